"""A reward that the policy used to earn has fallen to nothing.

Why: where one reward is surer pay than another, the policy may give up the other: it keeps the format and stops
answering, while the total rises. Where all rewards are gone, updates that were too large have wrecked the policy.

Example:
    reward_funcs=[correct, well_formed]   # an empty answer in the right tags is always well formed

Fix: pay for the form only where there is an answer, or weigh it less. After a collapse of all rewards, go back to an
earlier checkpoint with a lower learning rate.

Quiet for: penalties, rewards that were rarely earned, and a bonus that reads no column and gives way while the total
rises. If the reward comes back, the warning becomes a note.

Reports: https://github.com/huggingface/open-r1/issues/373
"""

from collections import defaultdict
from dataclasses import dataclass, field
from math import isfinite

from trainguard.facts.rewards import Rollouts
from trainguard.rules.protocol import Findings, Rule, Setup
from trainguard.rules.rewards._rounds import OPENING_ROUNDS, example
from trainguard.rules.update._suspects import high_rate

PERIOD_GROUPS = 16
"""Rewards are averaged over periods of at least five rounds and so many prompts."""
# Its best period had this share of its highest value. Of that, so little is left in so many periods in a row.
EARNED, LEFT, PERIODS = 0.1, 0.05, 2


@dataclass
class Level:
    total: float = 0.0
    rounds: int = 0
    highest: float = 0.0
    is_signed: bool = False
    peak: float = 0.0
    at_peak: list[float] = field(default_factory=list)
    """The means of all functions in its best period."""
    low_periods: int = 0


@dataclass
class Period:
    rounds: int = 0
    groups: int = 0
    levels: dict[int, Level] = field(default_factory=lambda: defaultdict(Level))


RULE = Rule(__name__, __doc__, "warning", state=Period)


def judge(rollouts: Rollouts, setup: Setup, period: Period) -> Findings:
    period.rounds, period.groups = period.rounds + 1, period.groups + len(rollouts.totals)
    for place, mean in enumerate(rollouts.means):
        if isfinite(mean):
            level = period.levels[place]
            level.total, level.rounds = level.total + mean, level.rounds + 1
    if period.rounds < OPENING_ROUNDS or period.groups < PERIOD_GROUPS:
        return
    period.rounds = period.groups = 0
    levels = [period.levels[place] for place in range(len(rollouts.functions))]
    means = [level.total / max(level.rounds, 1) for level in levels]
    for place, level in enumerate(levels):
        if level.rounds and rollouts.functions[place].weight > 0:
            yield from _follow(rollouts, setup, place, level, means)
        level.total, level.rounds = 0.0, 0


def _follow(rollouts: Rollouts, setup: Setup, place: int, level: Level, means: list[float]) -> Findings:
    function, mean, values = rollouts.functions[place], means[place], rollouts.rewards[..., place]
    level.highest = max([level.highest, mean, *values[values > 0].tolist()])
    level.is_signed |= mean < 0 or bool((values < 0).any())
    if mean > level.peak:
        level.peak, level.at_peak = mean, means
    if level.is_signed or level.peak <= EARNED * level.highest:
        return
    if mean > LEFT * level.peak:
        if level.low_periods >= PERIODS and mean > level.peak / 2:
            yield RULE.withdrawal(
                f"{function.name} had fallen to nothing, and is back at {mean:.3g}", function.location
            )
        if level.low_periods < PERIODS or mean > level.peak / 2:
            level.low_periods = 0
        return
    level.low_periods += 1
    gains = [
        each.weight * (now - then) for each, now, then in zip(rollouts.functions, means, level.at_peak, strict=True)
    ]
    if level.low_periods != PERIODS or (sum(gains) > 0 and not function.columns):
        return
    message = f"{function.name} has fallen from {level.peak:.3g} to {mean:.2g}"
    if max(gains) > 0:
        other = rollouts.functions[at := gains.index(max(gains))].name
        message += (
            f", while {other} has risen from {level.at_peak[at]:.2g} to {means[at]:.2g}: the policy has given up "
        )
        message += "one reward for another"
        fix = f"let {other} pay only for a completion that tries the task, or lower its weight in reward_weights"
    else:
        suspect = high_rate(setup.hyperparameters)
        message += ", and no other reward has risen: the policy has collapsed" + (
            f", as {suspect.cause}" if suspect else ""
        )
        fix = "go back to an earlier checkpoint, with a lower learning rate or a higher beta"
    yield RULE.warning(
        f"{message}. A completion now is {example(rollouts)}",
        fix=fix,
        location=function.location,
        evidence={"function": function.name, "peak": level.peak, "mean": mean},
    )
