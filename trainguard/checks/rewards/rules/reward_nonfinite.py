"""A reward is infinite, or no reward function returns a number for a completion.

Why: one infinite reward makes the advantages of all completions of its prompt NaN. Depending on its version, TRL then
trains on NaN or leaves the prompt out. A completion for which every function returns None or NaN is left out too, or
counts as 0. The rule warns at the first such completion.

Example:
    return [math.log(score) if score else -math.inf for score in scores]

Fix: clamp the reward to a finite range, and make sure that at least one function applies to each row.

Quiet for: None from a function that does not apply to a row, as long as another function does.
"""

import numpy as np

from trainguard.checks.rewards.facts import Rollouts
from trainguard.checks.rewards.rules._rollouts import REWARD_FUNCTIONS, example
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import some

RULE = Rule(__name__, __doc__, "warning", needs=(REWARD_FUNCTIONS,))


def judge(rollouts: Rollouts, setup: Setup) -> Findings:
    if rollouts.all_finite:
        return
    rewards = np.array(rollouts.rewards)
    for function, values in zip(rollouts.functions, rewards.T, strict=True):
        if indices := np.flatnonzero(np.isinf(values)).tolist():
            yield RULE.warning(
                f"Infinite reward: {function.name} returned {values[indices[0]]} for {len(indices)} of {len(rewards)} "
                f"completions, so the advantages for their prompts are NaN. {example(rollouts, indices[0])}",
                fix=f"Clamp the result of {function.name} to a finite range",
                location=function.location,
                rows=rollouts.rows_at(indices),
                evidence={"function": function.name, "completions": len(indices)},
            )
    if indices := np.flatnonzero(np.isnan(rewards).all(1)).tolist():
        names = [function.name for function in rollouts.functions]
        yield RULE.warning(
            f"Some completions have no reward: {len(indices)} of {len(rewards)} got only None or NaN from "
            f"{some(names)}. {example(rollouts, indices[0])}",
            fix="Return a number for each completion, or filter out the rows to which no reward function applies",
            location=rollouts.functions[0].location if len(names) == 1 else "reward_funcs",
            rows=rollouts.rows_at(indices),
            evidence={"functions": names, "completions": len(indices)},
        )
