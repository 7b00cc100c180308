"""Evaluation rows also occur in the training set.

Why: the evaluation loss then measures memorization, and picks the most overfitted checkpoint as the best. The rule
warns if at least 1% of the evaluation rows are training rows. It runs only in `check`.

Example:
    Trainer(train_dataset=data, eval_dataset=data.select(range(100)))

Fix:
    splits = data.train_test_split(test_size=100)   # after removing duplicates

Quiet for: very short rows, and the few duplicates that any large corpus has. Rows are compared exactly, as token ids or
as text, so near-duplicates and overlapping chunks are not found.
"""

from trainguard.checks.data.facts import Overlap
from trainguard.core.findings import MAX_ROWS
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning", commands=("check",), otherwise="the job has no evaluation data")

# A smaller overlap changes no metric by more than its noise.
MIN_OVERLAP_SHARE = 0.01


def judge(overlap: Overlap, setup: Setup) -> Findings:
    pairs = overlap.pairs
    if pairs and len(pairs) >= MIN_OVERLAP_SHARE * overlap.eval_rows:
        yield RULE.warning(
            f"The evaluation set overlaps the training set: {len(pairs):,} of {overlap.eval_rows:,} evaluation rows "
            f"are also training rows (evaluation row {pairs[0][0]} is training row {pairs[0][1]})",
            fix="Remove duplicates, then split the data once with dataset.train_test_split(...)",
            rows=[row for row, _ in pairs],
            evidence={"overlap": len(pairs), "train_rows": [row for _, row in pairs[:MAX_ROWS]]},
        )
