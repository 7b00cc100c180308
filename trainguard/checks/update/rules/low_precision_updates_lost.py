"""Most updates to 16-bit weights are too small to survive rounding.

Why: bfloat16 keeps 8 significant bits, so a weight of 0.02 ignores any update below 0.00006, and a norm weight of 1
ignores any below 0.002. The loss still falls, because the smallest weights move, but the model ends up worse than with
mixed precision. Transformers 5 loads a checkpoint in the dtype in which it was saved.

It is reported 9 steps after warm-up, if more than 50% of the updates are lost, out of at least 100 sampled ones. Up to
64 elements in each of up to 256 parameters are sampled, in the 2nd, 5th and 8th update at half of the peak learning
rate or more. Only elements with a gradient count.

Example:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    TrainingArguments(learning_rate=1e-5)

Fix: load the model with `dtype=torch.float32` and set `bf16=True`, or use an optimizer with master weights or
stochastic rounding.

Quiet for: float32 master weights and adapters, warm-up, and learning rates at which most updates survive. Only the
optimizers of torch, Transformers and bitsandbytes are checked. Others may compensate for rounding, and are skipped.

Reports: https://github.com/pytorch/ao/pull/1124, https://github.com/pytorch/pytorch/issues/120376
"""

from trainguard.checks.update.facts.weights import RoundedMovements
from trainguard.core.rule import Findings, Rule, Setup

# Some updates are near zero at any learning rate. Above a half, rounding matters more than the optimizer does.
MAX_LOST_SHARE = 0.5
# With this many sampled updates, the share is known to within about a tenth.
MIN_SAMPLES = 100

_CAUSES = ("nothing-trainable", "nothing-supervised", "learning-rate-zero", "nonfinite-update")

RULE = Rule(__name__, __doc__, "warning", suppressed_by=_CAUSES)


def judge(movements: RoundedMovements, setup: Setup) -> Findings:
    half = [parameter for parameter in movements.parameters if parameter.dtype.endswith("float16")]
    samples = sum(parameter.with_gradient for parameter in half)
    if samples < MIN_SAMPLES:
        return
    lost = sum(parameter.size * (1 - parameter.moved / parameter.with_gradient) for parameter in half)
    share = lost / sum(parameter.size for parameter in movements.parameters)
    if share > MAX_LOST_SHARE:
        worst = min(half, key=lambda parameter: parameter.moved / parameter.with_gradient)
        yield RULE.warning(
            f"About {share:.0%} of the weight updates are lost to rounding, because the weights are {worst.dtype} and "
            f"the learning rate is {movements.learning_rate:.3g}. For example, {worst.name} changed in {worst.moved} "
            f"of {worst.with_gradient} sampled updates",
            fix="Load the model with dtype=torch.float32 and set bf16=True, or use an optimizer with master weights "
            "or stochastic rounding",
            location=worst.name,
            evidence={"lost": share, "samples": samples, "learning_rate": movements.learning_rate},
        )
