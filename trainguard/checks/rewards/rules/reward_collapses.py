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

from dataclasses import dataclass, field

import numpy as np

from trainguard.checks.rewards.facts import Rollouts
from trainguard.checks.rewards.rules._rounds import OPENING_ROUNDS, example
from trainguard.checks.update.rules._suspects import high_rate
from trainguard.core.findings import Finding
from trainguard.core.rule import Findings, Rule, Setup

PERIOD_GROUPS = 16
"""Rewards are averaged over periods of at least five rounds and so many prompts."""
# At its earlier rate so many prompts would have earned the reward in full, and only this share of that is left. Even if
# each prompt earns all or nothing, chance does that about once in 10,000 times.
EXPECTED, LEFT = 20, 0.25


@dataclass
class Level:
    highest: float = 0.0
    is_signed: bool = False
    earlier: np.ndarray | None = None
    """The means of all functions, over the periods in which this one was earned."""
    periods: int = 0
    low_groups: int = 0
    told: bool = False


@dataclass
class Period:
    rewards: list[list[float]] = field(default_factory=list)
    rounds: int = 0
    groups: int = 0
    levels: dict[int, Level] = field(default_factory=dict)


RULE = Rule(__name__, __doc__, "warning", state=Period)


def judge(rollouts: Rollouts, setup: Setup, period: Period) -> Findings:
    period.rewards += rollouts.rewards
    period.rounds, period.groups = period.rounds + 1, period.groups + rollouts.groups
    if period.rounds < OPENING_ROUNDS or period.groups < PERIOD_GROUPS:
        return
    each, groups = np.array(period.rewards), period.groups
    period.rewards, period.rounds, period.groups = [], 0, 0
    given = np.isfinite(each)
    each = np.where(given, each, 0)
    means = each.sum(0) / np.maximum(given.sum(0), 1)
    for place, (low, high, share) in enumerate(zip(each.min(0), each.max(0), given.mean(0), strict=True)):
        level = period.levels.setdefault(place, Level())
        level.highest, level.is_signed = max(level.highest, high), level.is_signed or low < 0
        if share and rollouts.functions[place].weight > 0 and not level.is_signed:
            yield from _follow(rollouts, setup, place, level, means, int(groups * share))


def _follow(rollouts: Rollouts, setup: Setup, place: int, level: Level, means: np.ndarray, groups: int) -> Findings:
    function, earlier = rollouts.functions[place], means if level.earlier is None else level.earlier
    if means[place] >= LEFT * earlier[place]:
        if level.told and means[place] >= earlier[place] / 2:
            level.told = False
            yield RULE.withdrawal(
                f"{function.name} had collapsed, and is back at {means[place]:.3g}", function.location
            )
        level.periods, level.low_groups = level.periods + 1, 0
        level.earlier = earlier + (means - earlier) / level.periods
        return
    level.low_groups += groups
    if not level.told and level.low_groups * earlier[place] >= EXPECTED * level.highest:
        gains = (means - earlier) * [each.weight for each in rollouts.functions]
        if function.columns or gains.sum() <= 0:
            level.told = True
            yield _collapse(rollouts, setup, place, earlier, means, gains)


def _collapse(
    rollouts: Rollouts, setup: Setup, place: int, earlier: np.ndarray, means: np.ndarray, gains: np.ndarray
) -> Finding:
    function, at = rollouts.functions[place], int(gains.argmax())
    message = f"{function.name} has fallen from {earlier[place]:.2g} to {means[place]:.2g}"
    if gains[at] > -LEFT * gains[place]:
        other = rollouts.functions[at].name
        message += f" while {other} has risen from {earlier[at]:.2g} to {means[at]:.2g}"
        message += ", so the policy has given up one reward for another"
        fix = f"let {other} pay only for a completion that tries the task, or lower its weight in reward_weights"
    else:
        suspect = high_rate(setup.hyperparameters)
        message += ", and no other reward has risen, so the policy has collapsed"
        message += f": {suspect.cause}" if suspect else ""
        fix = "go back to an earlier checkpoint, with a lower learning rate or a higher beta"
    return RULE.warning(
        f"{message}. A completion now is {example(rollouts)}",
        fix=fix,
        location=function.location,
        evidence={"function": function.name, "earlier": float(earlier[place]), "mean": float(means[place])},
    )
