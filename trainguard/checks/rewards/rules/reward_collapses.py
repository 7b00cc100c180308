"""A reward that the policy used to earn has fallen to almost zero.

Why: when one reward is easier to earn than another, the policy may give up the harder one: it keeps the format and
stops answering, while the total reward rises. When all rewards fall, updates that were too large have broken the
policy.

Rewards are averaged over windows of at least 5 generation batches and 16 prompts. The rule warns when a function's mean
stays below 25% of its earlier mean for so many prompts that, at the earlier mean, 20 of them would have earned its
highest reward. The warning becomes a note if the mean returns to half of the earlier one.

Example:
    reward_funcs=[correct, well_formed]   # an empty answer in the right tags is always well formed

Fix: reward the format only if there is an answer, or give it a lower weight. If all rewards have collapsed, resume from
an earlier checkpoint with a lower learning rate.

Quiet for: functions with negative values or weights, rewards that were rarely earned, and a bonus that reads no dataset
column and falls while the total reward rises.

Reports: https://github.com/huggingface/open-r1/issues/373
"""

from dataclasses import dataclass, field

import numpy as np

from trainguard.checks.rewards.facts import Rollouts
from trainguard.checks.rewards.rules._rollouts import REWARD_FUNCTIONS, example
from trainguard.checks.update.rules._causes import high_rate
from trainguard.core.findings import Finding
from trainguard.core.rule import Findings, Rule, Setup

MIN_WINDOW_ROUNDS, MIN_WINDOW_GROUPS = 5, 16
# Even if each prompt earns all or nothing, such a drop happens by chance about once in 10,000 times.
MIN_EXPECTED_SUCCESSES, COLLAPSED_SHARE = 20, 0.25
RECOVERED_SHARE = 0.5


@dataclass
class FunctionHistory:
    highest: float = 0.0
    has_negative_values: bool = False
    earlier_means: np.ndarray | None = None
    """The means of all functions, over the windows in which this one had not collapsed."""
    earlier_windows: int = 0
    low_groups: int = 0
    is_reported: bool = False


@dataclass
class RewardWindow:
    rewards: list[list[float]] = field(default_factory=list)
    rounds: int = 0
    groups: int = 0
    histories: dict[int, FunctionHistory] = field(default_factory=dict)


RULE = Rule(__name__, __doc__, "warning", state=RewardWindow, needs=(REWARD_FUNCTIONS,))


def judge(rollouts: Rollouts, setup: Setup, window: RewardWindow) -> Findings:
    window.rewards += rollouts.rewards
    window.rounds, window.groups = window.rounds + 1, window.groups + rollouts.groups
    if window.rounds < MIN_WINDOW_ROUNDS or window.groups < MIN_WINDOW_GROUPS:
        return
    rewards, groups = np.array(window.rewards), window.groups
    window.rewards, window.rounds, window.groups = [], 0, 0
    finite = np.isfinite(rewards)
    rewards = np.where(finite, rewards, 0)
    means = rewards.sum(0) / np.maximum(finite.sum(0), 1)
    for index, (low, high, share) in enumerate(zip(rewards.min(0), rewards.max(0), finite.mean(0), strict=True)):
        history = window.histories.setdefault(index, FunctionHistory())
        history.highest = max(history.highest, high)
        history.has_negative_values |= low < 0
        if share and rollouts.functions[index].weight > 0 and not history.has_negative_values:
            yield from _track(rollouts, setup, index, history, means, int(groups * share))


def _track(
    rollouts: Rollouts, setup: Setup, index: int, history: FunctionHistory, means: np.ndarray, groups: int
) -> Findings:
    function = rollouts.functions[index]
    earlier = means if history.earlier_means is None else history.earlier_means
    if means[index] >= COLLAPSED_SHARE * earlier[index]:
        if history.is_reported and means[index] >= RECOVERED_SHARE * earlier[index]:
            history.is_reported = False
            message = f"The reward {function.name} has recovered from its collapse: its mean is {means[index]:.3g}"
            yield RULE.withdrawal(message, function.location)
        history.earlier_windows, history.low_groups = history.earlier_windows + 1, 0
        history.earlier_means = earlier + (means - earlier) / history.earlier_windows
        return
    history.low_groups += groups
    if not history.is_reported and history.low_groups * earlier[index] >= MIN_EXPECTED_SUCCESSES * history.highest:
        gains = (means - earlier) * [each.weight for each in rollouts.functions]
        if function.columns or gains.sum() <= 0:
            history.is_reported = True
            yield _collapse(rollouts, setup, index, earlier, means, gains)


def _collapse(
    rollouts: Rollouts, setup: Setup, index: int, earlier: np.ndarray, means: np.ndarray, gains: np.ndarray
) -> Finding:
    function, best = rollouts.functions[index], int(gains.argmax())
    drop = f"the mean of {function.name} has fallen from {earlier[index]:.2g} to {means[index]:.2g}"
    if gains[best] > -COLLAPSED_SHARE * gains[index]:
        other = rollouts.functions[best].name
        message = (
            f"The policy has given up one reward for another: {drop} while {other} has risen from "
            f"{earlier[best]:.2g} to {means[best]:.2g}"
        )
        fix = f"Make {other} reward only completions that attempt the task, or lower its weight in reward_weights"
    else:
        suspect = high_rate(setup.hyperparameters)
        message = f"The policy has collapsed: {drop}, and no other reward has risen"
        message += f". Likely cause: {suspect.cause}" if suspect else ""
        fix = "Resume from an earlier checkpoint with a lower learning_rate or a higher beta"
    return RULE.warning(
        f"{message}. {example(rollouts)}",
        fix=fix,
        location=function.location,
        evidence={"function": function.name, "earlier": float(earlier[index]), "mean": float(means[index])},
    )
