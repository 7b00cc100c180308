"""The loss leaves its recent range by far, and stays out.

Why: a run that has diverged keeps using its hardware, and each new checkpoint may rotate out the last good one.
The finding gives the step at which the rise began, and the rows around it.

Example:
    TrainingArguments(learning_rate=1e-2, max_grad_norm=0, warmup_steps=0)

Fix: read the rows, then resume from a checkpoint before that step with a lower learning rate or without them. Shuffle
data that is ordered by source or difficulty.

Quiet for: noise, a few hard batches, and the first 46 steps.

Reports: https://github.com/bigscience-workshop/Megatron-DeepSpeed/issues/57,
https://github.com/stas00/ml-engineering/issues/32
"""

from collections import deque
from dataclasses import dataclass, field, replace

from trainguard.checks.update.facts import StepLoss, StepLosses
from trainguard.checks.update.rules._suspects import high_rate
from trainguard.core.findings import Finding
from trainguard.core.rule import Findings, Rule, Setup

# If losses are independent, 10 in a row all exceed 32 earlier ones once in 1.5 billion steps, even with no margin.
RANGE_STEPS, OUT_STEPS = 32, 10
# The steps between, which a rise may take.
RISE_STEPS = 5
# By far: half of the range's width and a quarter of its top, and more than a loss near zero drifts.
WIDTHS, SHARE, LEAST = 0.5, 0.25, 0.1

_STEPS = RANGE_STEPS + RISE_STEPS + OUT_STEPS


@dataclass
class Recent:
    steps: deque[StepLoss] = field(default_factory=lambda: deque(maxlen=_STEPS))


RULE = Rule(__name__, __doc__, "warning", state=Recent)


def judge(new: StepLosses, setup: Setup, recent: Recent) -> Findings:
    for now in new.steps:
        recent.steps.append(now)
        risen = len(recent.steps) == _STEPS and now[1] > recent.steps[0][1] + LEAST
        if risen and (finding := _spike(*zip(*recent.steps, strict=True))):
            recent.steps.clear()
            suspect = high_rate(setup.hyperparameters) if setup.hyperparameters.shuffled else None
            yield replace(finding, message=f"{finding.message}: {suspect.cause}") if suspect else finding


def _spike(steps: tuple[int, ...], losses: tuple[float, ...], rows: tuple[tuple[int, ...], ...]) -> Finding | None:
    low, high, lowest_out = min(losses[:RANGE_STEPS]), max(losses[:RANGE_STEPS]), min(losses[-OUT_STEPS:])
    limit = high + max(WIDTHS * (high - low), SHARE * abs(high), LEAST)
    if lowest_out <= limit:
        return None
    onset = next(index for index, loss in enumerate(losses) if loss > limit)
    return RULE.warning(
        f"the loss lay between {low:.3g} and {high:.3g} for {RANGE_STEPS} steps, rose at step {steps[onset]}, "
        f"and has been at least {lowest_out:.3g} for the last {OUT_STEPS}",
        fix=f"read these rows, and resume from before step {steps[onset]} with a lower learning rate or without "
        "them; shuffle data that is ordered by source",
        step=steps[-1],
        split="train",
        rows=rows[onset][:10] + rows[onset - 1] + rows[onset],
        evidence={"onset": steps[onset], "low": low, "high": high, "loss": losses[-1]},
    )
