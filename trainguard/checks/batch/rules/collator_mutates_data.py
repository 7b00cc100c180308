"""The collator changes the data set's own rows.

Why: a data set that keeps its rows in memory hands the collator the rows themselves. Whatever the collator writes
there stays, so the second epoch trains on other data than the first. trainguard puts back what the rows
held, so the data stays whole. A key that the collator adds is left in the row.

Example:
    for row in rows:
        row["input_ids"].append(tokenizer.eos_token_id)   # one more on every epoch

Fix:
    rows = [{**row, "input_ids": [*row["input_ids"], tokenizer.eos_token_id]} for row in rows]

Quiet for: rows that are built afresh on each read, as Arrow data sets do, and popping keys from such rows; a list
replaced by a tensor of the same values; a new number under a key that is no label, such as a count of visits.
"""

from trainguard.checks.batch.facts import RowWrite
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning")


def judge(write: RowWrite, setup: Setup) -> Findings:
    what = "the data set's own rows" if write.column is None else f"{write.column!r} in the data set's own rows"
    action = "puts them back" if write.restored else "had no copy of these, and puts later ones back"
    yield RULE.warning(
        f"the collator changes {what}, so later epochs would differ; trainguard {action}",
        fix="copy a value before changing it (.clone(), .copy(), list(...)), and build new rows, not edited ones",
        location=write.location,
        rows=write.rows,
        evidence={"column": write.column},
    )
