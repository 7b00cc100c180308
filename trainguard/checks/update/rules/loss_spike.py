"""The loss jumps far above its recent range, and stays there.

Why: a run that has diverged keeps using its hardware, and each new checkpoint may replace the last good one.
The finding gives the step at which the rise began, and the rows around that step.

It is reported once 10 losses in a row exceed the range of 32 earlier ones, with 5 steps allowed for the rise between.
They must exceed the top of that range by more than half its width, more than 25% and more than 0.1. Losses are
checked 16 steps at a time, so the warning may come up to 15 steps late.

Example:
    TrainingArguments(learning_rate=1e-2, max_grad_norm=0, warmup_steps=0)

Fix: inspect the rows, then resume from a checkpoint before that step, with a lower learning rate or without those
rows. Shuffle data that is ordered by source or difficulty.

Quiet for: noise, a few hard batches, and the first 46 steps.

Reports: https://github.com/bigscience-workshop/Megatron-DeepSpeed/issues/57,
https://github.com/stas00/ml-engineering/issues/32
"""

from collections import deque

from trainguard.checks.update.facts.losses import StepLoss, StepLosses
from trainguard.checks.update.rules._causes import high_rate
from trainguard.checks.update.rules._rising_loss import describe_rise, margin, with_cause
from trainguard.core.findings import Finding
from trainguard.core.rule import Findings, Rule, Setup

# If losses are independent, 10 in a row all exceed 32 earlier ones once in 1.5 billion steps, even with no margin.
RANGE_STEPS, HIGH_STEPS = 32, 10
# The steps between those two windows, which the rise may take.
RISE_STEPS = 5
MIN_RISE, MIN_RISE_PER_RANGE_WIDTH = 0.1, 0.5

_WINDOW = RANGE_STEPS + RISE_STEPS + HIGH_STEPS

RULE = Rule(__name__, __doc__, "warning", state=lambda: deque(maxlen=_WINDOW))


def judge(new: StepLosses, setup: Setup, window: deque[StepLoss]) -> Findings:
    for latest in new.steps:
        window.append(latest)
        has_risen = len(window) == _WINDOW and latest[1] > window[0][1] + MIN_RISE
        if has_risen and (finding := _spike(window, setup)):
            window.clear()
            yield finding


def _spike(window: deque[StepLoss], setup: Setup) -> Finding | None:
    steps, losses, rows = zip(*window, strict=True)
    low, high, recent = min(losses[:RANGE_STEPS]), max(losses[:RANGE_STEPS]), losses[-HIGH_STEPS:]
    limit = high + max(margin(high, MIN_RISE), MIN_RISE_PER_RANGE_WIDTH * (high - low))
    if min(recent) <= limit:
        return None
    onset = next(index for index, loss in enumerate(losses) if loss > limit)
    earlier = f"was between {low:.3g} and {high:.3g} for {RANGE_STEPS} steps"
    message = describe_rise(f"The loss spiked at step {steps[onset]} and has not recovered", earlier, recent)
    return RULE.warning(
        with_cause(message, high_rate(setup.hyperparameters) if setup.hyperparameters.shuffled else None),
        fix=f"Inspect these rows, then resume from a checkpoint before step {steps[onset]} with a lower learning rate "
        "or without them. Shuffle the data if it is ordered by source",
        step=steps[-1],
        split="train",
        rows=rows[onset][:10] + rows[onset - 1] + rows[onset],
        evidence={"onset": steps[onset], "low": low, "high": high, "loss": losses[-1]},
    )
