"""A packed document can see the previous one, although the batch marks the boundaries between them.

Why: each document is trained with an unrelated one as its context, which the boundaries were meant to prevent.
Transformers reads boundaries from `position_ids` only if there is no attention mask and no cache, and many
architectures do not read them at all. trainguard changes the first of two documents in a row of at most 11 tokens in a
dry run, and warns if the outputs for the second change by more than 0.001% of the largest output. The test runs once,
on the first batch that has a boundary: in `position_ids` that restart, `cu_seq_lens_q`, `seq_idx`, a 4-D attention
mask, or a 2-D mask that numbers the documents. A live run waits 32 batches for one.

Example:
    batch = {"input_ids": ids, "position_ids": restarting, "attention_mask": torch.ones_like(ids), "labels": labels}

Fix:
    batch = {"input_ids": ids, "position_ids": restarting, "labels": labels}

Quiet for: plain concatenation that marks no boundaries.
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
        "Set use_cache=False and use flash attention, or pass a block-diagonal 4-D attention_mask, or turn packing "
        "off. Recurrent and convolutional layers also need seq_idx in the batch"
    )
    if leak.flat_mask:
        fix = (
            "Remove the 2-D attention_mask from the batch and set use_cache=False, because the model ignores the "
            "boundaries if it has a mask or a cache. If this warning remains, use flash attention or turn packing off. "
            "Recurrent and convolutional layers also need seq_idx in the batch"
        )
    yield RULE.warning(
        f"Packed documents can see each other, although {leak.marked_by} marks their boundaries: "
        f"changing the previous document {leak.effect}",
        fix=remedy(setup, "separate documents", fix),
        location=leak.location,
        evidence={**leak.evidence, "marked_by": leak.marked_by},
    )
