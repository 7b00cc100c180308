"""Under a preference loss, the chosen answers have become far less likely than under the reference.

Why: DPO rewards only the gap between chosen and rejected, which also grows when both fall. The probability goes to text
that is in neither, and the model repeats itself or babbles, while loss, margins and accuracy all look good.

Example:
    DPOConfig(learning_rate=2e-4)   # for all weights

Fix:
    DPOConfig(learning_rate=5e-7, loss_type=["sigmoid", "sft"])

Quiet for: the mild fall that DPO usually shows, of less than one nat a token, and to less than three times the
reference's loss.

Reports: https://github.com/hiyouga/LlamaFactory/issues/1347, https://github.com/NJUNLP/MAPO/issues/3
"""

from math import exp

from trainguard.checks.rewards.facts import ChosenLikelihood
from trainguard.core.rule import DONE, Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning")

# In nats a token, and in all. An answer of a word or two falls by the first in sound runs.
A_TOKEN, AN_ANSWER = 1.0, 8.0
# Answers that the reference finds likely have less room: their loss is so many times its own, and higher by so much.
TIMES, AT_LEAST = 3.0, 3.0
# Published recipes take 5e-7 to 1e-6 for all weights, and up to 5e-5 for an adapter.
HIGH_RATE, HIGH_ADAPTER_RATE = 1e-5, 2e-4


def judge(chosen: ChosenLikelihood, setup: Setup) -> Findings:
    fall, given = chosen.reference - chosen.policy, setup.hyperparameters
    if fall < max(AN_ANSWER, A_TOKEN * chosen.tokens) and fall < max(AT_LEAST, (1 - TIMES) * chosen.reference):
        return
    message = (
        f"over {chosen.batches} batches the log probability of the chosen answers has fallen from "
        f"{chosen.reference:.3g} to {chosen.policy:.3g}: each of their tokens is "
        f"{exp(min(fall / chosen.tokens, 99)):.3g} times less likely than under the reference"
    )
    fix = 'add a supervised term on the chosen answers (loss_type: ["sigmoid", "sft"]), or raise beta'
    if given.adam and given.rate and given.rate >= (HIGH_ADAPTER_RATE if given.adapter else HIGH_RATE):
        message += f"; the learning rate of {given.rate:g} is too high for a preference loss"
        fix = f"lower the learning rate to about {'1e-5' if given.adapter else '5e-7'}, or {fix}"
    evidence = {"policy": chosen.policy, "reference": chosen.reference, "tokens": chosen.tokens}
    yield RULE.warning(message, fix=fix, evidence=evidence)
    yield DONE
