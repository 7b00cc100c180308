"""The completions of a prompt all get the same reward, so none has an advantage; or one function never varies.

Why: the policy learns only from differences within a group. Without any, the run goes on to its end, moved by nothing
but the KL term and weight decay. The finding names what holds: sampling without randomness, weights that cancel, a
reward that depends on the prompt alone, or one that no completion earns.

Example:
    def correct(completions, answer, **kwargs):
        return [float(c == a) for c, a in zip(completions, answer)]   # chats give lists of messages, never equal

Fix: call the function by hand on the completion that the finding quotes. If the task is too hard, add a reward that the
policy earns now and then, or fine-tune on a few solutions first.

Quiet for: a sparse reward, and a function that stays at a value above 0, as a format reward does once it is learned. A
penalty that stays at 0 is a note, and so is one function's None. The warning comes after five rounds without any
advantage, and for one function of several after twenty. If the rewards vary later, as on a hard task, it becomes a
note.

Reports: https://github.com/modelscope/ms-swift/issues/4547, https://github.com/modelscope/ms-swift/issues/4570
"""

from dataclasses import dataclass, field
from math import inf, isfinite, isnan
from statistics import fmean

import numpy as np

from trainguard.checks.rewards.facts import LastRound, RewardFunction, Rollouts
from trainguard.checks.rewards.rules._rounds import FEWEST_ROUNDS, OPENING_ROUNDS, cut_at, example
from trainguard.core.findings import Severity
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import some

# Once rewards have varied, so many rounds and groups must pass without. A sparse reward has long gaps.
LATER_ROUNDS, LATER_GROUPS = 20, 256
_ALL = "reward_funcs"


@dataclass
class Stretch:
    """Rounds in a row without an advantage."""

    rounds: int = 0
    groups: int = 0
    identical: int = 0
    """The groups whose completions are one text."""
    truncated: float = 0.0
    low: float = inf
    high: float = -inf
    total: float = 0.0
    told: bool = False


@dataclass
class Course:
    flat: Stretch = field(default_factory=Stretch)
    opening: float | None = None
    """The mean reward of the first round that varied."""
    idle: dict[int, float] | None = None
    """By their places, the functions that have given only one value, which may be NaN."""
    told: set[int] = field(default_factory=set)


RULE = Rule(__name__, __doc__, "warning", "note", state=Course)


def judge(rollouts: Rollouts, setup: Setup, course: Course) -> Findings:
    flat = course.flat
    if course.idle is None or course.idle:
        yield from _follow_functions(rollouts, course)
    if rollouts.varying:
        if flat.told:
            message = f"for {flat.rounds} rounds no completion had an advantage; in round {rollouts.number} one has"
            yield RULE.withdrawal(message, _ALL)
        if flat.rounds:
            course.flat = Stretch()
        if course.opening is None:
            course.opening = fmean(_finite(rollouts))
    elif rollouts.judged and not flat.told:
        _extend(flat, rollouts)
        is_long = flat.rounds >= LATER_ROUNDS and flat.groups >= LATER_GROUPS
        if is_long or (course.opening is None and flat.rounds == OPENING_ROUNDS):
            yield from _no_advantage(rollouts, course)
    if rollouts.number >= LATER_ROUNDS and course.idle:
        yield from _idle_functions(rollouts, course)


def judge_last(last: LastRound, setup: Setup, course: Course) -> Findings:
    if course.opening is None and course.flat.rounds >= FEWEST_ROUNDS and not course.flat.told:
        yield from _no_advantage(last.rollouts, course)
    if last.rollouts.number >= FEWEST_ROUNDS:
        yield from _idle_functions(last.rollouts, course)


def _finite(rollouts: Rollouts) -> list[float]:
    return list(filter(isfinite, rollouts.totals))


def _extend(flat: Stretch, rollouts: Rollouts) -> None:
    groups, size = rollouts.groups, rollouts.size
    totals, texts = _finite(rollouts), rollouts.completions
    flat.rounds, flat.groups = flat.rounds + 1, flat.groups + groups
    flat.identical += sum(texts[at : at + size].count(texts[at]) == size for at in range(0, groups * size, size))
    flat.truncated += rollouts.truncated
    flat.low, flat.high = min(flat.low, *totals), max(flat.high, *totals)
    flat.total += sum(totals) / len(totals)


def _no_advantage(rollouts: Rollouts, course: Course) -> Findings:
    flat, mean = course.flat, course.flat.total / course.flat.rounds
    flat.told = True
    has_learned = mean > course.opening if course.opening is not None else rollouts.sampling.resumed and mean > 0
    severity: Severity = "note" if has_learned else "warning"
    cause, fix = _cause(rollouts, flat)
    if has_learned:
        cause, fix = f"the rewards have settled at {mean:.3g}", "end the run, or give it harder prompts"
    span = f"the {'first' if course.opening is None else 'last'} {flat.rounds} rounds ({flat.groups:,} prompts)"
    yield RULE.finding(
        severity,
        f"in {span} no completion had an advantage, so the policy learns nothing: {cause}. One is {example(rollouts)}",
        fix=fix,
        location=_ALL,
        rows=rollouts.rows_at([rollouts.first_own]),
        evidence={
            "functions": [function.name for function in rollouts.functions],
            "rounds": flat.rounds,
            "groups": flat.groups,
            "completion": rollouts.text(rollouts.first_own),
        },
    )


def _cause(rollouts: Rollouts, flat: Stretch) -> tuple[str, str]:
    names, size = some([function.name for function in rollouts.functions]), rollouts.size
    if flat.identical >= 0.9 * flat.groups:
        same = f"the {size} completions of a prompt are the same text"
        if setting := rollouts.sampling.greedy_by:
            return f"{same}, as {setting} leaves no randomness", "sample with temperature=1.0, and without that setting"
        return (
            f"{same}, as the policy is all but deterministic",
            "raise the temperature, or start from an earlier model",
        )
    rewards = np.reshape(rollouts.rewards, (rollouts.groups, size, -1))
    if (np.fmax.reduce(rewards, 1) > np.fmin.reduce(rewards, 1)).any():
        weights = [function.weight for function in rollouts.functions]
        return f"the rewards of {names} vary, but cancel under the weights {weights}", "correct reward_weights"
    if flat.high > flat.low:
        cause = f"the reward of {names} differs between prompts, but never between the completions of one"
        return (
            cause,
            "see that the function reads the completion, and that the prompts are neither all easy nor all hard",
        )
    cause, fix = f"the reward of {names} is always {flat.low:g}", "call the function by hand on this completion"
    if (share := flat.truncated / flat.rounds) >= 0.9:
        cause += f", and {share:.0%} of the completions are cut at {cut_at(rollouts)}"
        return cause, f"if it looks for the end of an answer, raise max_completion_length; or else {fix}"
    return cause, f"{fix}; if the task is too hard, add a reward that the policy earns now and then"


def _follow_functions(rollouts: Rollouts, course: Course) -> Findings:
    each = np.array(rollouts.rewards)
    lows, highs = np.fmin.reduce(each).tolist(), np.fmax.reduce(each).tolist()
    if course.idle is None:
        course.idle = {at: lows[at] for at, function in enumerate(rollouts.functions) if function.weight}
    for place, value in list(course.idle.items()):
        if isnan(lows[place]):
            continue
        course.idle[place] = value = lows[place] if isnan(value) else value
        if not lows[place] == highs[place] == value <= 0:
            del course.idle[place]
            if place in course.told:
                function = rollouts.functions[place]
                yield RULE.withdrawal(f"{function.name} first varied in round {rollouts.number}", function.location)


def _idle_functions(rollouts: Rollouts, course: Course) -> Findings:
    for place, value in (course.idle or {}).items() if course.opening is not None else ():
        if place not in course.told:
            course.told.add(place)
            yield from _idle(rollouts.functions[place], value, rollouts)


def _idle(function: RewardFunction, value: float, rollouts: Rollouts) -> Findings:
    may_be_meant = isnan(value) or (value == 0 and function.may_be_penalty)
    purpose = "applies only to other rows" if isnan(value) else "is a penalty"
    yield RULE.finding(
        "note" if may_be_meant else "warning",
        f"{function.name} has given {'None or NaN' if isnan(value) else f'{value:g}'} for every completion of "
        f"{rollouts.number} rounds, so only the other rewards teach. One is {example(rollouts)}",
        fix=f"nothing, if it {purpose}" if may_be_meant else f"call {function.name} by hand on this completion",
        location=function.location,
        evidence={"function": function.name, "rounds": rollouts.number},
    )
