"""A value in the config has the wrong type, is not among the choices, or is out of range.

Why: the job stops on it, often only after the model and the data are loaded. Curly quotes become part of the value, and
a file saved as UTF-16 is not read at all (a warning where `examples/train.py` would read it).

Example:
    lr_scheduler_type: cosin

Fix:
    lr_scheduler_type: cosine

Quiet for: `2e-5`, which YAML reads as text and the trainer as a number; `eval_strategy: no`; a null.
"""

from collections.abc import Iterator

from trainguard.facts.config import WrongEncoding, WrongValue
from trainguard.facts.setup import Setup
from trainguard.findings import Finding
from trainguard.rules.protocol import Rule

RULE = Rule(__name__, __doc__, "error", "warning")


@RULE.on(WrongValue)
def judge(wrong: WrongValue, setup: Setup) -> Iterator[Finding]:
    yield RULE.error(wrong.problem, fix=wrong.fix, location=wrong.where, evidence={"key": wrong.key})


@RULE.on(WrongEncoding)
def judge_encoding(wrong: WrongEncoding, setup: Setup) -> Iterator[Finding]:
    yield RULE.finding(
        "error" if wrong.certain else "warning",
        f"the config is saved as {wrong.encoding}, which the parsers of Transformers and TRL cannot read",
        fix="save it as UTF-8, without a byte order mark",
        location=wrong.where,
    )
