"""Most updates to 16-bit weights are smaller than their rounding step, and are lost.

Why: bfloat16 keeps 8 bits of a number, so a weight of 0.02 ignores any update below 0.00006, and a norm weight of 1
any below 0.002. The loss still falls, because the smallest weights move, but the model ends worse than in mixed
precision. Transformers 5 loads a checkpoint in the type in which it was saved.

Example:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    TrainingArguments(learning_rate=1e-5)

Fix: load the model with `dtype=torch.float32` and set `bf16=True`, or use an optimizer with master weights or
stochastic rounding.

Quiet for: float32 master weights and adapters, stochastic rounding, warm-up, and rates at which most updates arrive.

Reports: https://github.com/pytorch/ao/pull/1124, https://github.com/pytorch/pytorch/issues/120376
"""

from trainguard.checks.update.facts import RoundedMovements
from trainguard.core.rule import Findings, Rule, Setup

# Some updates are near zero at any rate. Above a half, rounding decides more than the optimizer does.
LOST_SHARE = 0.5
# With this many sampled updates the share is known to within a tenth or so.
FEWEST_SAMPLES = 100

_CAUSES = ("nothing-trainable", "nothing-supervised", "learning-rate-zero", "nonfinite-update")

RULE = Rule(__name__, __doc__, "warning", suppressed_by=_CAUSES)


def judge(movements: RoundedMovements, setup: Setup) -> Findings:
    narrow = [parameter for parameter in movements.parameters if parameter.dtype.endswith("float16")]
    samples = sum(parameter.pushed for parameter in narrow)
    if samples < FEWEST_SAMPLES:
        return
    lost = sum(parameter.size * (1 - parameter.moved / parameter.pushed) for parameter in narrow)
    share = lost / sum(parameter.size for parameter in movements.parameters)
    if share > LOST_SHARE:
        worst = min(narrow, key=lambda parameter: parameter.moved / parameter.pushed)
        yield RULE.warning(
            f"about {share:.0%} of the updates are rounded away, because the weights are {worst.dtype} and the "
            f"learning rate is {movements.rate:.3g}; {worst.name} changed in {worst.moved} of {worst.pushed} samples",
            fix="load the model with dtype=torch.float32 and set bf16=True, or use an optimizer with master weights "
            "or stochastic rounding",
            location=worst.name,
            evidence={"lost": share, "samples": samples, "learning_rate": movements.rate},
        )
