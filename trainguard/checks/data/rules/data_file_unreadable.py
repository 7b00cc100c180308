"""The run's loader raises on a data file.

Why: the job dies after its wait in the queue, with an error that names neither the line nor the cause.

Example:
    {"text": "Press "reset" twice."}

Fix:
    {"text": "Press \\"reset\\" twice."}   # or write each row with json.dumps

Quiet for: every file that the loader reads. The file is examined only after the run's own loader has failed on it.

Reports: https://github.com/huggingface/datasets/issues/5955, https://github.com/huggingface/datasets/issues/6460
"""

from trainguard.checks.data.facts import Unreadable
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "error", commands=("check",))


def judge(fact: Unreadable, setup: Setup) -> Findings:
    problem = fact.problem
    yield RULE.error(f"the data cannot be loaded: {problem.cause}", fix=problem.fix, location=problem.location)
