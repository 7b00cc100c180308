"""The run's loader raises an exception on a data file.

Why: the job fails after its wait in the queue, with an error that names neither the line nor the cause. The rule gives
the first of these causes that it finds in each file, or else the loader's message:
- Any format: bytes that are not UTF-8, a cut-off last line, a Git LFS pointer or a workbook with a text extension, or a
  `test_file` that does not exist although `train_file` does.
- CSV: too many fields in a row, a quote that is never closed, notes above the header, headers that differ between
  files, or text in a column whose first 10,000 rows are numbers.
- JSON: an unescaped quote, backslash or line break, Python's `str(row)`, stray commas, comments, Markdown fences, or a
  key that first appears in a later file or after the first 10 MiB.

A line of more than 64 MiB, or a one-line JSON array of more than 512 MiB, is refused before the loader starts, and the
job stays unchecked.

Example:
    {"text": "Press "reset" twice."}

Fix:
    {"text": "Press \\"reset\\" twice."}   # or write each row with json.dumps

Quiet for: every file that the loader can read. A file is examined only after the loader has failed on it.

Reports: https://github.com/huggingface/datasets/issues/5955, https://github.com/huggingface/datasets/issues/6460
"""

from trainguard.checks.data.facts import Unreadable
from trainguard.checks.data.rules._files import fix_of
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "error", commands=("check",), otherwise="no config file was checked")


def judge(fact: Unreadable, setup: Setup) -> Findings:
    problem = fact.problem
    yield RULE.error(f"The data cannot be loaded: {problem.cause}", fix=fix_of(problem), location=problem.location)
