"""The outputs for real tokens depend on padding that the attention mask should hide.

Why: a row's output then changes with the length of the longest row in its batch, and differs again at inference, where
there is no padding. The usual causes are a mask that is not passed on, and pooling or a convolution that includes the
padded positions. trainguard changes the padding of a row of at most 11 tokens in a dry run, and warns if the outputs
for its real tokens change by more than 0.001% of the largest output. The test runs once, on the first batch that has
padding. A live run waits 32 batches for one.

Example:
    pooled = hidden.mean(dim=1)

Fix:
    pooled = (hidden * attention_mask[..., None]).sum(dim=1) / attention_mask.sum(dim=1, keepdim=True)

Quiet for: right padding in a causal model, models that take no mask, and data that is never padded.
"""

from trainguard.checks.layout.facts.leaks import PaddingLeak
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning", otherwise="no batch has padding, or the model gets no attention mask")


def judge(leak: PaddingLeak, setup: Setup) -> Findings:
    fix = "Pass attention_mask to that module, and apply it before attention, pooling or convolution"
    yield RULE.warning(
        f"Padding affects the outputs for real tokens: changing the masked {leak.side} padding {leak.effect}",
        fix=f'{fix}. For a causal model, you can set padding_side="right" instead' if leak.side == "left" else fix,
        location=leak.location,
        evidence={**leak.evidence, "side": leak.side},
    )
