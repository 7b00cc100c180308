"""Settings that are known to make a run diverge or stall. A rule that sees a symptom names the one that applies."""

from typing import NamedTuple

from trainguard.core.facts.setup import Hyperparameters

# Adam moves each weight by up to the learning rate in a step, and pretrained weights are around 0.02.
HIGH_LEARNING_RATE, HIGH_ADAPTER_LEARNING_RATE = 1e-3, 5e-3
HIGH_NON_ADAM_LEARNING_RATE = 1.0
# Above this, even a small model that is trained from scratch may fail.
EXTREME_LEARNING_RATE = 0.01
USUAL_RATES = "about 2e-5 for full fine-tuning, or 2e-4 for an adapter"


class KnownCause(NamedTuple):
    cause: str
    """A clause, to follow "Likely cause:"."""
    fix: str


def half_weights(given: Hyperparameters) -> KnownCause | None:
    if not given.half:
        return None
    return KnownCause(
        f"{len(given.half):,} trainable weights are float16, so Adam divides by zero: its epsilon ({given.epsilon:g}) "
        "and its squared gradients round to zero in float16",
        "Keep the trained weights in float32 (fp16=True still computes in float16), or load them in bfloat16",
    )


def high_rate(given: Hyperparameters) -> KnownCause | None:
    limit = HIGH_ADAPTER_LEARNING_RATE if given.adapter else HIGH_LEARNING_RATE
    if given.rate is None or given.rate < (limit if given.adam else HIGH_NON_ADAM_LEARNING_RATE):
        return None
    return KnownCause(
        f"the learning rate of {given.rate:g} is too high",
        "Lower the learning rate" + (f". For a pretrained model, use {USUAL_RATES}" if given.adam else ""),
    )
