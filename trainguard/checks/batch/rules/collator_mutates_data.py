"""The collator modifies the dataset's rows in place.

Why: an in-memory dataset passes its rows to the collator without copying them. Whatever the collator writes into them
stays, so the second epoch trains on different data than the first. trainguard restores the rows after each batch, but
leaves any key that the collator adds. To do so it copies tensors and arrays of up to 128 KiB, of up to 16 MiB in an
epoch's first batch, and of any size once the collator is known to write. A write to a value that was not copied is
reported, but cannot be undone. Of such a NumPy array, about 256 elements are compared.

Example:
    for row in rows:
        row["input_ids"].append(tokenizer.eos_token_id)   # one more on every epoch

Fix:
    rows = [{**row, "input_ids": [*row["input_ids"], tokenizer.eos_token_id]} for row in rows]

Quiet for: rows that are built anew on each read, as in Arrow datasets, and popping keys from such rows; a list that is
replaced by a tensor of the same values; a changed number under a key that is not a label, such as a visit counter.
"""

from trainguard.checks.batch.facts import RowWrite
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning")


def judge(write: RowWrite, setup: Setup) -> Findings:
    what = "the dataset's rows" if write.column is None else f"the dataset's {write.column!r} column"
    outcome = (
        "trainguard restores the rows after each batch"
        if write.restored
        else "trainguard could not restore the listed rows, but will restore later ones"
    )
    yield RULE.warning(
        f"The collator modifies {what} in place, so later epochs would train on changed data; {outcome}",
        fix="Copy each value in the collator before changing it (.clone(), .copy() or list(...)), "
        "and build new rows instead of editing the given ones",
        location=write.location,
        rows=write.rows,
        evidence={"column": write.column},
    )
