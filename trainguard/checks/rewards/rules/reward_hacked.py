"""The policy has learned one completion that gets the full reward, whatever the right answer is.

Why: a function that only searches the text for the answer also rewards a list of all possible answers. The reward then
rises as it does in a healthy run.

The rule watches functions that read a dataset column. It warns when a function's mean has risen from below 75% of its
highest reward to at least that, one text makes up at least 75% of a generation batch, and that text has received the
highest reward for 3 different values of the column.

Example:
    return [float(label in text) for text, label in zip(completions, label)]

Fix: extract one answer from the completion, and compare it with the label.

Quiet for: functions that read no column, such as format or length rewards; functions that never return a positive
value; and one completion for rows that have the same answer.

Reports: https://github.com/Liuziyu77/Visual-RFT/issues/79
"""

from collections import Counter
from dataclasses import dataclass, field
from math import inf

from trainguard.checks.rewards.facts import RewardFunction, Rollouts, as_text
from trainguard.checks.rewards.rules._rollouts import REWARD_FUNCTIONS, quoted
from trainguard.core.findings import Finding
from trainguard.core.rule import DONE, Findings, Rule, Setup
from trainguard.core.wording import some

MIN_SHARE_OF_HIGHEST_REWARD = MIN_SHARE_OF_COMPLETIONS = 0.75
MIN_DISTINCT_ANSWERS = 3
_MAX_ANSWER_CHARS = 40


@dataclass
class HackEvidence:
    lowest_mean: float = inf
    highest_reward: float = 0.0
    text: str = ""
    answers: set[str] = field(default_factory=set)
    """The column values for which `text` has received the highest reward."""


RULE = Rule(__name__, __doc__, "warning", state=dict, needs=(REWARD_FUNCTIONS,), once=True)


def judge(rollouts: Rollouts, setup: Setup, by_function: dict[int, HackEvidence]) -> Findings:
    if not any(function.columns for function in rollouts.functions):
        yield RULE.not_applicable("no reward function reads a dataset column")
        yield DONE
    for index, function in enumerate(rollouts.functions):
        if not function.columns or function.weight <= 0:
            continue
        mean, rewards = rollouts.means[index], [each[index] for each in rollouts.rewards]
        seen = by_function.setdefault(index, HackEvidence())
        seen.lowest_mean, seen.highest_reward = min(seen.lowest_mean, mean), max([seen.highest_reward, *rewards])
        if not seen.highest_reward or not seen.lowest_mean < MIN_SHARE_OF_HIGHEST_REWARD * seen.highest_reward <= mean:
            continue
        texts = Counter(map(as_text, filter(None, rollouts.completions)))
        text, count = next(iter(texts.most_common(1)), ("", 0))
        if not text or count < MIN_SHARE_OF_COMPLETIONS * texts.total():
            continue
        if text != seen.text:
            seen.text, seen.answers = text, set()
        if len(seen.answers) >= MIN_DISTINCT_ANSWERS:
            continue  # It has been reported.
        for position, row in enumerate(rollouts.local_rows, rollouts.local_offset):
            if rollouts.text(position) == text and rewards[position] == seen.highest_reward:
                seen.answers.add(", ".join(repr(row.get(column))[:_MAX_ANSWER_CHARS] for column in function.columns))
        if len(seen.answers) >= MIN_DISTINCT_ANSWERS:
            yield _finding(function, seen)


def _finding(function: RewardFunction, seen: HackEvidence) -> Finding:
    columns = " and ".join(map(repr, function.columns))
    source = f"the {columns} column{'s' if len(function.columns) > 1 else ''}"
    return RULE.warning(
        f"The policy exploits the reward function {function.name}: it answers most prompts with {quoted(seen.text)}, "
        f"which gets the top reward of {seen.highest_reward:g} for {len(seen.answers)} different values of {source} "
        f"({some(sorted(seen.answers))})",
        fix=f"Make {function.name} extract a single answer from the completion, and compare only that with {source}",
        location=function.location,
        evidence={"function": function.name, "completion": seen.text},
    )
