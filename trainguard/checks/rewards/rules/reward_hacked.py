"""The policy has learned one completion that gets the full reward, whatever the right answer is.

Why: a function that only looks for the answer somewhere in the text also pays for a list of all answers. The reward
then rises as in a sound run.

Example:
    return [float(label in text) for text, label in zip(completions, label)]

Fix: extract one answer from the completion, and compare that.

Quiet for: functions that read no column of the data, such as those for format or length; and one completion for rows
that have the same answer.

Reports: https://github.com/Liuziyu77/Visual-RFT/issues/79
"""

from collections import Counter
from dataclasses import dataclass, field

from trainguard.checks.rewards.facts import Rollouts, as_text
from trainguard.checks.rewards.rules._rounds import quoted
from trainguard.core.rule import DONE, Findings, Rule, Setup
from trainguard.core.wording import some

# One text is this share of a round, and has had the full reward for so many different answers.
SHARE, ANSWERS = 0.75, 3


@dataclass
class Paid:
    lowest: float
    """Of the rounds' means."""
    highest: float
    """Of single rewards."""
    text: str = ""
    answers: set[str] = field(default_factory=set)
    told: bool = False


RULE = Rule(__name__, __doc__, "warning", state=dict)


def judge(rollouts: Rollouts, setup: Setup, functions: dict[int, Paid]) -> Findings:
    if not any(function.columns for function in rollouts.functions):
        yield RULE.not_applicable("no reward function reads a column of the data")
        yield DONE
    for place, function in enumerate(rollouts.functions):
        if not function.columns or function.weight <= 0 or function.may_be_penalty:
            continue
        mean, values = rollouts.means[place], [each[place] for each in rollouts.rewards]
        paid = functions.setdefault(place, Paid(float("inf"), 0.0))
        paid.lowest, paid.highest = min(paid.lowest, mean), max([paid.highest, *values])
        if paid.told or not paid.lowest < SHARE * paid.highest <= mean:
            continue
        own = range(rollouts.first_own, rollouts.first_own + len(rollouts.own_rows))
        texts = Counter(map(as_text, filter(None, rollouts.completions)))
        text, count = next(iter(texts.most_common(1)), ("", 0))
        if not text or count < SHARE * texts.total():
            continue
        if text != paid.text:
            paid.text, paid.answers = text, set()
        for at, row in zip(own, rollouts.own_rows, strict=True):
            if rollouts.text(at) == text and values[at] == paid.highest:
                paid.answers.add(", ".join(repr(row.get(column))[:40] for column in function.columns))
        if len(paid.answers) >= ANSWERS:
            paid.told = True
            yield RULE.warning(
                f"the policy exploits the reward {function.name}: it gives most prompts the one completion "
                f"{quoted(text)}, which gets {paid.highest:g} whether {' and '.join(function.columns)} is "
                f"{some(sorted(paid.answers))}",
                fix="extract a single answer from the completion, and compare that",
                location=function.location,
                evidence={"function": function.name, "completion": text},
            )
