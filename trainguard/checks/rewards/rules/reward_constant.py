"""All completions of a prompt get the same reward, so every advantage is zero; or one reward function never varies.

Why: the policy learns only from differences between the completions of one prompt. Without any, only the KL term and
weight decay change it. The finding names the cause: sampling without randomness, reward weights that cancel, a reward
that depends on the prompt alone, or a reward that no completion earns.

If every advantage is zero in the first 5 generation batches, the rule warns when the settings explain it: greedy
sampling with at least 90% identical groups, or rewards that cancel under a zero or negative weight. Otherwise the
reward may just be sparse, and that is a note. It is a warning after 20 batches and 256 prompts in a row without an
advantage, or at the end of a run of at least 3 batches that never had one. If the rewards have settled above their
first level, it stays a note.

One function among several is reported after 20 batches and 256 prompts, or at the end of the run. A constant that
lowers the total reward is a warning, and so is a constant 0 from a function that reads a dataset column, as an accuracy
reward does. Any other constant 0 is a note, because a penalty that never applies has the same values. So is a constant
None.

Example:
    def correct(completions, answer, **kwargs):
        return [float(c == a) for c, a in zip(completions, answer)]   # chats give lists of messages, never equal

Fix: call the function by hand on the completion that the finding quotes. If the task is too hard, add a reward that the
policy sometimes earns, or fine-tune on a few solutions first.

Quiet for: a function that stays at a positive value, as a format reward does once it is learned, and a function with
weight 0.

Reports: https://github.com/modelscope/ms-swift/issues/4547, https://github.com/modelscope/ms-swift/issues/4570
"""

from dataclasses import dataclass, field
from math import inf, isfinite, isnan
from statistics import fmean
from typing import NamedTuple

import numpy as np

from trainguard.checks.rewards.facts import LastRound, Rollouts
from trainguard.checks.rewards.rules._rollouts import (
    MIN_ROUNDS,
    OPENING_ROUNDS,
    REWARD_FUNCTIONS,
    describe_limit,
    example,
)
from trainguard.core.findings import Finding, Severity
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import some

# A sparse reward has long gaps, so only a streak of this length is conclusive.
CONCLUSIVE_ROUNDS, CONCLUSIVE_GROUPS = 20, 256
MIN_IDENTICAL_SHARE = MIN_TRUNCATED_SHARE = 0.9


@dataclass
class FlatStreak:
    """Consecutive rounds in which every advantage is zero."""

    rounds: int = 0
    groups: int = 0
    identical_groups: int = 0
    """The groups whose completions are all the same text."""
    sum_of_truncated_shares: float = 0.0
    sum_of_means: float = 0.0
    low: float = inf
    high: float = -inf
    is_concluded: bool = False


@dataclass
class RewardHistory:
    streak: FlatStreak = field(default_factory=FlatStreak)
    first_mean: float | None = None
    """The mean reward of the first round that had an advantage."""
    constants: dict[int, float] | None = None
    """The functions that have returned one value so far and are not reported yet, by index. The value may be NaN."""


class _Cause(NamedTuple):
    text: str
    fix: str
    is_setting: bool = False
    """Whether a setting explains it, so that a sparse reward cannot."""


RULE = Rule(__name__, __doc__, "warning", "note", state=RewardHistory, needs=(REWARD_FUNCTIONS,))


def judge(rollouts: Rollouts, setup: Setup, history: RewardHistory) -> Findings:
    streak = history.streak
    if history.constants is None or history.constants:
        _track_constants(rollouts, history)
    if rollouts.varying_groups:
        if streak.rounds:
            history.streak = FlatStreak()
        if history.first_mean is None:
            history.first_mean = fmean(_finite_totals(rollouts))
    elif rollouts.comparable_groups and not streak.is_concluded:
        _extend(streak, rollouts)
        is_conclusive = _is_conclusive(streak.rounds, streak.groups)
        if is_conclusive or (history.first_mean is None and streak.rounds == OPENING_ROUNDS):
            yield _no_advantage(rollouts, history, is_conclusive=is_conclusive)
    if history.constants and _is_conclusive(rollouts.round_number, rollouts.round_number * rollouts.groups):
        yield from _constant_functions(rollouts, history)


def judge_last(last: LastRound, setup: Setup, history: RewardHistory) -> Findings:
    if history.first_mean is None and history.streak.rounds >= MIN_ROUNDS and not history.streak.is_concluded:
        yield _no_advantage(last.rollouts, history, is_conclusive=True)
    if last.rollouts.round_number >= MIN_ROUNDS:
        yield from _constant_functions(last.rollouts, history)


def _is_conclusive(rounds: int, groups: int) -> bool:
    return rounds >= CONCLUSIVE_ROUNDS and groups >= CONCLUSIVE_GROUPS


def _finite_totals(rollouts: Rollouts) -> list[float]:
    return list(filter(isfinite, rollouts.totals))


def _extend(streak: FlatStreak, rollouts: Rollouts) -> None:
    size, totals, texts = rollouts.group_size, _finite_totals(rollouts), rollouts.completions
    starts = range(0, rollouts.groups * size, size)
    streak.rounds += 1
    streak.groups += len(starts)
    streak.identical_groups += sum(texts[start : start + size].count(texts[start]) == size for start in starts)
    streak.sum_of_truncated_shares += rollouts.truncated_share
    streak.sum_of_means += sum(totals) / len(totals)
    streak.low, streak.high = min(streak.low, *totals), max(streak.high, *totals)


def _no_advantage(rollouts: Rollouts, history: RewardHistory, *, is_conclusive: bool) -> Finding:
    streak, first_mean = history.streak, history.first_mean
    mean, cause = streak.sum_of_means / streak.rounds, _cause(rollouts, streak)
    has_learned = rollouts.sampling.resumed and mean > 0 if first_mean is None else mean > first_mean
    streak.is_concluded = has_learned or is_conclusive or cause.is_setting
    severity: Severity = "note"
    if has_learned:
        conclusion = "The policy has stopped learning"
        cause = _Cause(
            f"the rewards have settled at {mean:.3g}",
            "If that is the highest reward, end the run or add harder prompts; otherwise raise temperature",
        )
    elif streak.is_concluded:
        severity, conclusion = "warning", "The policy learns nothing"
    else:
        conclusion = "The policy has had nothing to learn from so far"
    return RULE.finding(
        severity,
        f"{conclusion}: {cause.text}. Every advantage was 0 in the {'first' if first_mean is None else 'last'} "
        f"{streak.rounds} generation batches ({streak.groups:,} prompts). {example(rollouts)}",
        fix=cause.fix,
        location="reward_funcs",
        rows=rollouts.rows_at([rollouts.local_offset]),
        evidence={
            "functions": [function.name for function in rollouts.functions],
            "rounds": streak.rounds,
            "groups": streak.groups,
            "completion": rollouts.text(rollouts.local_offset),
        },
    )


def _cause(rollouts: Rollouts, streak: FlatStreak) -> _Cause:
    names, size = some([function.name for function in rollouts.functions]), rollouts.group_size
    if streak.identical_groups >= MIN_IDENTICAL_SHARE * streak.groups:
        same = f"the {size} completions of each prompt are the same text"
        if setting := rollouts.sampling.greedy_setting:
            fix = f"Remove {setting}, and sample with temperature=1.0"
            return _Cause(f"{same}, because {setting} leaves no randomness", fix, is_setting=True)
        fix = "Raise temperature, or start from an earlier checkpoint"
        return _Cause(f"{same}, because the policy is almost deterministic", fix)
    rewards = np.reshape(rollouts.rewards, (rollouts.groups, size, -1))
    if (np.fmax.reduce(rewards, 1) > np.fmin.reduce(rewards, 1)).any():
        weights = [function.weight for function in rollouts.functions]
        text = f"the rewards of {names} vary, but cancel under the weights {weights}"
        # Under positive weights, two rewards can also cancel by chance.
        return _Cause(text, "Correct reward_weights, so that the weighted sum varies", is_setting=min(weights) <= 0)
    if streak.high > streak.low:
        return _Cause(
            f"the reward of {names} differs between prompts, but never between the completions of one prompt",
            f"Check that the reward of {names} depends on the completion, and that the prompts are not all too easy "
            "or too hard",
        )
    text, by_hand = f"the reward of {names} is always {streak.low:g}", f"{names} by hand on the example completion"
    if (share := streak.sum_of_truncated_shares / streak.rounds) >= MIN_TRUNCATED_SHARE:
        return _Cause(
            f"{text}, and {share:.0%} of the completions are truncated at {describe_limit(rollouts)}",
            f"Raise max_completion_length if the reward needs the end of the answer; otherwise call {by_hand}",
        )
    return _Cause(text, f"Call {by_hand}; if the task is too hard, add a reward that the policy sometimes earns")


def _track_constants(rollouts: Rollouts, history: RewardHistory) -> None:
    rewards, functions = np.array(rollouts.rewards), rollouts.functions
    lows, highs = np.fmin.reduce(rewards).tolist(), np.fmax.reduce(rewards).tolist()
    if history.constants is None:
        history.constants = {index: lows[index] for index, function in enumerate(functions) if function.weight}
    for index, value in list(history.constants.items()):
        if isnan(lows[index]):
            continue
        history.constants[index] = value = lows[index] if isnan(value) else value
        if not lows[index] == highs[index] == value or value * functions[index].weight > 0:
            del history.constants[index]


def _constant_functions(rollouts: Rollouts, history: RewardHistory) -> Findings:
    if history.first_mean is None or not history.constants:
        return  # While no reward varies, one finding covers them all.
    constants, history.constants = history.constants, {}
    for index, value in constants.items():
        function = rollouts.functions[index]
        may_be_penalty = value == 0 and not (function.columns and function.weight > 0)
        exception = "is a penalty that no completion has triggered" if may_be_penalty else ""
        if isnan(value):
            exception = "applies to none of these rows"
        yield RULE.finding(
            "note" if exception else "warning",
            f"The reward function {function.name} has no effect on training: it returned "
            f"{'None or NaN' if isnan(value) else f'{value:g}'} for every completion of {rollouts.round_number} "
            f"generation batches. {example(rollouts)}",
            fix=f"Call {function.name} by hand on the example completion to find out why"
            + (f". Ignore this note if the function {exception}" if exception else ""),
            location=function.location,
            evidence={"function": function.name, "rounds": rollouts.round_number},
        )
