"""Real tokens depend on what lies under the padding mask.

Why: a row's output then changes with the length of the longest row in its batch, and differs again at inference,
where there is no padding. The usual causes are a mask that is not passed on, and pooling or a convolution that runs
over the padded positions.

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
    fix = "pass attention_mask on to that module, and apply it before attending, pooling or convolving"
    yield RULE.warning(
        f"real tokens see the padding on their {leak.side}: changing what is under the attention mask {leak.effect}",
        fix=f"{fix}; a causal model can also be padded on the right" if leak.side == "left" else fix,
        location=leak.location,
        evidence={**leak.evidence, "side": leak.side},
    )
