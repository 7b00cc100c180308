"""A model that is trained to predict the next token can see it.

Why: the model learns to copy the answer. The loss falls quickly, in evaluation too, and generation, where no later
token exists, gives nonsense. The usual causes are a dropped causal mask, a convolution that is padded on both sides,
and an encoder with a language-modelling head.

Example:
    output = F.scaled_dot_product_attention(query, key, value)

Fix:
    output = F.scaled_dot_product_attention(query, key, value, is_causal=True)

Quiet for: encoders, a prompt that is read in both directions but not trained on, and spans that the batch itself
marks as bidirectional with a 4-D mask or token types.
"""

from trainguard.checks.layout.facts.leaks import FutureLeak
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(
    __name__, __doc__, "warning", otherwise="the probed batch does not train the model to predict the next token"
)


def judge(leak: FutureLeak, setup: Setup) -> Findings:
    yield RULE.warning(
        f"the model is trained to predict the next token, but can see it: changing later tokens {leak.effect}",
        fix="apply a causal mask in that module (is_causal=True, or is_decoder=True in an encoder's config), "
        "and pad convolutions on the left only",
        location=leak.location,
        evidence=leak.evidence,
    )
