"""A custom training loop passes a column of the batch to the wrong `forward` parameter.

Why: the order of `forward`'s parameters differs between models and has changed between releases. `token_type_ids`
passed as the attention mask hide the text, and nothing raises, because the shapes are equal. The rule compares
`input_ids`, `attention_mask`, `token_type_ids`, `position_ids` and `labels`.

Example:
    model(batch["input_ids"], batch["token_type_ids"], batch["attention_mask"])

Fix:
    model(**batch)

Quiet for: `input_ids` passed as `labels` or the reverse; custom models, whose parameters may mean anything.
"""

from trainguard.checks.labels.facts import ColumnsInPlace, MisplacedColumn
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning", otherwise="no custom loop passes a batch's columns to a Transformers model")


def judge(misplaced: MisplacedColumn, setup: Setup) -> Findings:
    yield RULE.warning(
        f"Swapped model arguments: the batch's {misplaced.column} is passed as {misplaced.parameter}",
        fix="Pass the columns by name, as in model(**batch)",
        location=misplaced.location,
        evidence={"column": misplaced.column, "parameter": misplaced.parameter},
    )


def judge_correct_call(call: ColumnsInPlace, setup: Setup) -> Findings:
    """Makes the rule count as checked."""
    yield from ()
