"""The output for one row depends on the other rows of the batch.

Why: the model learns from whichever rows happen to share a batch, and answers differently at another batch size. The
usual causes are a softmax or a mean over the wrong axis, and a sequence-first layer that is given batch-first input.

Example:
    layer = nn.TransformerEncoderLayer(width, heads)
    hidden = layer(embeddings)  # (batch, sequence, width)

Fix:
    layer = nn.TransformerEncoderLayer(width, heads, batch_first=True)

Quiet for: BatchNorm, experts with a capacity limit, and outputs that compare each row with each other row.
"""

from trainguard.checks.layout.facts.leaks import RowLeak
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning", otherwise="no batch has two rows of at least 4 tokens")


def judge(leak: RowLeak, setup: Setup) -> Findings:
    yield RULE.warning(
        f"a row's output depends on the other rows of its batch: changing another row {leak.effect}",
        fix="check the dim of each softmax, mean and norm in that module, and whether it expects the batch axis first",
        location=leak.location,
        evidence=leak.evidence,
    )
