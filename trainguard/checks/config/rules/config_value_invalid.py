"""A value in the config has the wrong type, is not one of the allowed choices, or is out of range.

Why: the job crashes on it, often only after the model and the data are loaded. Curly quotes around a value are reported
too, because YAML keeps them as part of the value.

Example:
    lr_scheduler_type: cosin

Fix:
    lr_scheduler_type: cosine

Quiet for: `2e-5`, which YAML reads as a string and the trainer as a number; `eval_strategy: no`; a null, which gives
the default.
"""

from trainguard.checks.config.facts import WrongValue
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "error", commands=("check",), otherwise="no config file was checked")


def judge(wrong: WrongValue, setup: Setup) -> Findings:
    yield RULE.error(wrong.problem, fix=wrong.fix, location=wrong.where, evidence={"key": wrong.key})
