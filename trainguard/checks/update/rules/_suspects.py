"""The settings that are known to wreck or to stall a run. A rule that sees a symptom names the one that holds."""

from typing import NamedTuple

from trainguard.core.facts.setup import Hyperparameters

# Adam moves each weight by up to the rate in a step, and pretrained weights are of the order of 0.02.
HIGH_RATE, HIGH_ADAPTER_RATE = 1e-3, 5e-3
# Above this, even a small model that starts from nothing may not train.
WRECKING_RATE = 0.01
USUAL_RATES = "about 2e-5 for all weights, or 2e-4 for an adapter"


class Suspect(NamedTuple):
    cause: str
    fix: str


def half_weights(given: Hyperparameters) -> Suspect | None:
    if not given.half:
        return None
    return Suspect(
        f"{len(given.half):,} trainable weights are float16, in which Adam's epsilon ({given.epsilon:g}) and its "
        "squared gradients round to zero, so it divides by zero",
        "keep the trained weights in float32 (fp16=True still computes in float16), or load them in bfloat16",
    )


def high_rate(given: Hyperparameters) -> Suspect | None:
    limit = (HIGH_ADAPTER_RATE if given.adapter else HIGH_RATE) if given.adam else 1.0
    if given.rate is None or given.rate < limit:
        return None
    return Suspect(
        f"the learning rate of {given.rate:g} is too high",
        f"lower the learning rate; pretrained models take {USUAL_RATES}" if given.adam else "lower the learning rate",
    )
