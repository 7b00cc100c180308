"""A reward is infinite, or no function gives a number for a completion.

Why: one infinite reward makes the advantages of its whole group NaN. Depending on its version, TRL then trains on NaN
or leaves the group out. A completion for which every function returns None or NaN is left out too, or counts as 0.

Example:
    return [math.log(score) if score else -math.inf for score in scores]

Fix: clamp the reward to a finite range, and see that at least one function applies to each row.

Quiet for: None from a function that does not apply to a row, as long as another does.
"""

import numpy as np

from trainguard.checks.rewards.facts import Rollouts
from trainguard.checks.rewards.rules._rounds import quoted
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import some

RULE = Rule(__name__, __doc__, "warning")


def judge(rollouts: Rollouts, setup: Setup) -> Findings:
    if rollouts.finite:
        return
    each = np.array(rollouts.rewards)
    for function, values in zip(rollouts.functions, each.T, strict=True):
        if places := np.flatnonzero(np.isinf(values)).tolist():
            yield RULE.warning(
                f"{function.name} gave {values[places[0]]} for {len(places)} of {len(each)} completions, which leaves "
                f"their groups no finite advantage. One is {quoted(rollouts.text(places[0]))}",
                fix="clamp the reward to a finite range",
                location=function.location,
                rows=rollouts.rows_at(places),
                evidence={"function": function.name, "completions": len(places)},
            )
    if places := np.flatnonzero(np.isnan(each).all(1)).tolist():
        names = [function.name for function in rollouts.functions]
        yield RULE.warning(
            f"{len(places)} of {len(each)} completions got only None or NaN from {some(names)}, so they have no "
            f"reward to learn from. One is {quoted(rollouts.text(places[0]))}",
            fix="return a number for each completion, or filter out the rows to which no function applies",
            location=rollouts.functions[0].location if len(names) == 1 else "reward_funcs",
            rows=rollouts.rows_at(places),
            evidence={"functions": names, "completions": len(places)},
        )
