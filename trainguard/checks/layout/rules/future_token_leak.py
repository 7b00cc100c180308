"""A model that is trained to predict the next token can see that token.

Why: the model learns to copy the answer. The loss falls quickly, in evaluation too, but generation gives nonsense,
because no later token exists there. The usual causes are a missing causal mask, a convolution that is padded on both
sides, and an encoder with a language modeling head. trainguard changes the later tokens of a row of at most 11 tokens
in a dry run, and warns if the earlier outputs change by more than 0.001% of the largest output. The test runs once. It
misses a leak that needs longer rows, or that is behind weights that are still zero.

Example:
    output = F.scaled_dot_product_attention(query, key, value)

Fix:
    output = F.scaled_dot_product_attention(query, key, value, is_causal=True)

Quiet for: encoders, a prompt that is attended to in both directions but not trained on, and spans that the batch marks
as bidirectional with a 4-D mask or token types.
"""

from trainguard.checks.layout.facts.leaks import FutureLeak
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(
    __name__, __doc__, "warning", otherwise="the tested batch does not train the model to predict the next token"
)


def judge(leak: FutureLeak, setup: Setup) -> Findings:
    yield RULE.warning(
        f"The model can see the tokens that it is trained to predict: changing later tokens {leak.effect}",
        fix="Apply a causal mask in that module (is_causal=True, or is_decoder=True in an encoder's config), "
        "and pad convolutions on the left only",
        location=leak.location,
        evidence=leak.evidence,
    )
