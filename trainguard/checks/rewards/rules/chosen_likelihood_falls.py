"""Under a preference loss, the chosen answers have become far less likely than under the reference model.

Why: DPO rewards only the margin between chosen and rejected, which also grows when both become less likely. The
probability moves to unrelated text, and the model repeats itself or writes nonsense, while loss, margins and accuracy
all look good.

Every 8 batches, and at the end of training if at least 4 are left, the rule compares the mean log probability of the
chosen answers under the policy and the reference. It warns in either of two cases:
- It has dropped by at least 1 nat per token and 8 nats per answer.
- It has dropped by at least 3 nats per answer, and the policy's loss is at least 3 times the reference's.

The finding also names the learning rate if that is at least 1e-5 with Adam, or 2e-4 for an adapter.

Example:
    DPOConfig(learning_rate=2e-4)   # full fine-tuning

Fix:
    DPOConfig(learning_rate=5e-7, loss_type=["sigmoid", "sft"])

Quiet for: the smaller drop that DPO usually shows.

Reports: https://github.com/hiyouga/LlamaFactory/issues/1347, https://github.com/NJUNLP/MAPO/issues/3
"""

from math import exp

from trainguard.checks.rewards.facts import ChosenLikelihood
from trainguard.core.rule import DONE, Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning", otherwise="it checks preference training with a reference model, as in DPO")

# In nats. In healthy runs, an answer of one or two words can exceed the first limit alone.
MIN_DROP_PER_TOKEN, MIN_DROP_PER_SEQUENCE = 1.0, 8.0
# For answers that are likely under the reference, a smaller drop is already a large one.
MIN_LOSS_RATIO, MIN_DROP_WITH_RATIO = 3.0, 3.0
# Published recipes use 5e-7 to 1e-6 for full fine-tuning, and up to 5e-5 for an adapter.
HIGH_LEARNING_RATE, HIGH_ADAPTER_LEARNING_RATE = 1e-5, 2e-4


def judge(chosen: ChosenLikelihood, setup: Setup) -> Findings:
    drop, given = chosen.reference - chosen.policy, setup.hyperparameters
    is_large = drop >= max(MIN_DROP_PER_SEQUENCE, MIN_DROP_PER_TOKEN * chosen.tokens)
    multiplies_loss = drop >= max(MIN_DROP_WITH_RATIO, (1 - MIN_LOSS_RATIO) * chosen.reference)
    if not (is_large or multiplies_loss):
        return
    message = (
        f"The chosen answers have become far less likely: their log probability is {chosen.policy:.3g} under the "
        f"policy and {chosen.reference:.3g} under the reference model (mean of {chosen.batches} batches), so each "
        f"token is {exp(min(drop / chosen.tokens, 99)):.3g} times less likely"
    )
    remedy = 'a supervised loss on the chosen answers (loss_type: ["sigmoid", "sft"]), or raise beta'
    fix = f"Add {remedy}"
    too_high = HIGH_ADAPTER_LEARNING_RATE if given.adapter else HIGH_LEARNING_RATE
    if given.adam and given.rate and given.rate >= too_high:
        message += f". The learning rate of {given.rate:g} is too high for a preference loss"
        fix = f"Lower learning_rate to about {'1e-5' if given.adapter else '5e-7'}, add {remedy}"
    evidence = {"policy": chosen.policy, "reference": chosen.reference, "tokens": chosen.tokens}
    yield RULE.warning(message, fix=fix, evidence=evidence)
    yield DONE
