"""The batch marks the borders of packed documents, and a document still sees the one before it.

Why: each document is trained with an unrelated one as its context, which is what the borders were meant to prevent.
Transformers reads borders from `position_ids` only if there is no attention mask and no cache, and many architectures
do not read them at all.

Example:
    batch = {"input_ids": ids, "position_ids": restarting, "attention_mask": torch.ones_like(ids), "labels": labels}

Fix:
    batch = {"input_ids": ids, "position_ids": restarting, "labels": labels}

Quiet for: plain concatenation that marks no borders.
"""

from trainguard.checks.layout.facts.leaks import PackedLeak
from trainguard.core.remedies import remedy
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(
    __name__,
    __doc__,
    "warning",
    otherwise="no batch marks the boundaries of packed documents, or the model has no output per token",
)


def judge(leak: PackedLeak, setup: Setup) -> Findings:
    fix = (
        "train with use_cache=False and an attention implementation that reads the borders, pass a block-diagonal "
        "4-D attention_mask, or turn packing off; recurrent and convolutional layers need seq_idx"
    )
    if leak.flat_mask:
        fix = f"leave the 2-D attention_mask out of the batch, since it hides the borders. If that is not enough, {fix}"
    yield RULE.warning(
        f"the batch marks document borders in {leak.marked_by}, but a document sees the one before it: "
        f"changing the earlier document {leak.effect}",
        fix=remedy(setup, "separate documents", fix),
        location=leak.location,
        evidence={**leak.evidence, "marked_by": leak.marked_by},
    )
