"""A loop gives the model one of the batch's columns as another.

Why: the order of `forward`'s parameters differs between models and has changed between releases. Segment ids in the
place of the attention mask hide the text, and nothing raises, as the shapes agree.

Example:
    model(batch["input_ids"], batch["token_type_ids"], batch["attention_mask"])

Fix:
    model(**batch)

Quiet for: inputs that are also the labels; models of your own, whose parameters may mean anything.
"""

from trainguard.checks.labels.facts import MisplacedColumn
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning")


def judge(misplaced: MisplacedColumn, setup: Setup) -> Findings:
    yield RULE.warning(
        f"the model's arguments are swapped: it gets the batch's {misplaced.column} as its {misplaced.parameter}",
        fix="pass the columns by name, as in model(**batch)",
        location=misplaced.location,
        evidence={"column": misplaced.column, "parameter": misplaced.parameter},
    )
