"""Evaluation rows also occur in training.

Why: the evaluation loss then measures memory, and picks the most overfitted checkpoint as the best.

Example:
    Trainer(train_dataset=data, eval_dataset=data.select(range(100)))

Fix:
    splits = data.train_test_split(test_size=100)   # after removing duplicates

Quiet for: very short rows, and the odd duplicate that any large corpus has. Rows are compared exactly, as token ids or
as text, so near-duplicates and overlapping chunks are not found. It runs in preflight only.
"""

from trainguard.checks.data.facts import Overlap
from trainguard.core.findings import MAX_ROWS
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning", commands=("check",))

# Less than this moves no metric by more than its noise.
SHARE = 0.01


def judge(overlap: Overlap, setup: Setup) -> Findings:
    pairs = overlap.pairs
    if pairs and len(pairs) >= SHARE * overlap.eval_rows:
        yield RULE.warning(
            f"{len(pairs):,} of {overlap.eval_rows:,} evaluation rows are also training rows "
            f"(evaluation row {pairs[0][0]} is training row {pairs[0][1]})",
            fix="remove duplicates, then split once: dataset.train_test_split(...)",
            rows=[row for row, _ in pairs],
            evidence={"overlap": len(pairs), "train_rows": [row for _, row in pairs[:MAX_ROWS]]},
        )
