"""The output for one row depends on the other rows of the batch.

Why: the model learns from whichever rows happen to share a batch, and gives different outputs at another batch size.
The usual causes are a softmax or a mean over the wrong axis, and a sequence-first layer that gets batch-first input.
trainguard changes one of two rows of at most 11 tokens in a dry run, and warns if the outputs for the other row change
by more than 0.001% of the largest output. The test runs once, on the first batch that has two rows of at least 4
tokens. A live run waits 32 batches for one.

Example:
    layer = nn.TransformerEncoderLayer(width, heads)
    hidden = layer(embeddings)  # (batch, sequence, width)

Fix:
    layer = nn.TransformerEncoderLayer(width, heads, batch_first=True)

Quiet for: batch norm, experts with a capacity limit, and outputs that compare every row with every other row.
"""

from trainguard.checks.layout.facts.leaks import RowLeak
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning", otherwise="no batch has two rows of at least 4 tokens")


def judge(leak: RowLeak, setup: Setup) -> Findings:
    yield RULE.warning(
        f"A row's output depends on the other rows of its batch: changing another row {leak.effect}",
        fix="Check the dim of each softmax, mean and norm in that module, and pass batch_first=True where needed",
        location=leak.location,
        evidence=leak.evidence,
    )
