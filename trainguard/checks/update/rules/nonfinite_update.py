"""A NaN or infinite gradient is about to be applied to the weights.

Why: one such update ruins the weights and the optimizer's state for good. Trainer goes on, logs the loss as 0.0, and
saves checkpoints full of NaN. The error is raised before the update. It is a warning when the loss or the norm is not
finite but the gradients are, when the fp16 scaler skips step after step, and when DeepSpeed skips a step in bf16 or
float32. An optimizer of your own may skip the update, so there it is a warning first, and an error right after the
update if the weights are no longer finite.

Example:
    loss = outputs.loss + distance.sqrt().mean()   # the gradient is infinite where distance is 0

Fix: start from the input, module or parameter that the finding names. Look for NaN in the rows, a division, logarithm
or root of zero, an overflow in fp16, or a learning rate that is too high.

Quiet for: a step that the fp16 scaler skips, and the NaN loss of a batch with no target.

Reports: https://github.com/AnswerDotAI/ModernBERT/issues/233, https://github.com/sunwei925/LMM-EVQA/issues/2
"""

from math import isfinite

from trainguard.checks.update.facts import DroppedStep, NonfiniteStep, SkippedSteps
from trainguard.checks.update.rules._suspects import half_weights, high_rate
from trainguard.core.findings import Severity
from trainguard.core.rule import Findings, Rule, Setup

# The scale starts at 2**16 and halves with each skip, so after this many even unscaled gradients would overflow.
SKIPS_IN_A_ROW = 20

_ORIGINS = {
    "input": ("the batch's {} already holds such a value", "repair or filter these rows"),
    "weight": ("the weight {} already holds such a value", "load a sound checkpoint, or initialise this weight"),
    "output": (
        "the first module to return such a value is {}",
        "look in this module for an overflow or a division by zero; lower the learning rate, or prefer bf16 to fp16",
    ),
    "gradient": (
        "the last parameter in the model whose gradient is affected is {}",
        "look between this parameter and the loss for a division, logarithm or root of zero, or an overflow",
    ),
}
_FIX = "look in the loss and in these rows for a division, logarithm or root of zero, or an overflow"

RULE = Rule(__name__, __doc__, "error", "warning")


def judge(step: NonfiniteStep, setup: Setup) -> Findings:
    numbers = f"loss {step.loss:.4g}" + ("" if step.norm is None else f", gradient norm {step.norm:.4g}")
    evidence = {"loss": str(step.loss), "gradient_norm": str(step.norm)}  # JSON has no NaN.
    severity: Severity = "warning"
    if not step.poisoned:
        message = f"the {'gradient norm' if isfinite(step.loss) else 'loss'} is not finite, although every gradient is"
    elif step.applied:
        severity = "error"
        message = f"the optimizer at {step.own_optimizer} has applied a NaN or infinite gradient to the weights"
    elif step.own_optimizer:
        message = f"the optimizer at {step.own_optimizer} gets a NaN or infinite gradient, and has to skip it"
    else:
        severity, message = "error", "a NaN or infinite gradient is about to be applied to the weights"
    message += f" ({numbers})"
    fix, rows, location = _FIX, step.rows, setup.custom_loss
    if (origin := step.origin) is not None:
        place, fix = _ORIGINS[origin.kind]
        message += f"; {place.format(origin.name)}"
        rows, location, evidence["origin"] = origin.rows or rows, origin.name, origin.kind
    given, kind = setup.hyperparameters, step.origin and step.origin.kind
    if step.no_targets and not isfinite(step.loss):
        message += ". All labels of this step are -100, so a loss that divides by their number divides by zero"
        fix = "raise the length limit so that answers survive, check that their marker is found, or filter such rows"
    elif (
        not step.first
        and kind != "input"
        and (suspect := half_weights(given) or (kind == "weight" and high_rate(given)))
    ):
        message, fix = f"{message}. The cause: {suspect.cause}", suspect.fix
    elif given.computes_in_half and not isfinite(step.loss) and kind not in ("input", "weight") and setup.model.library:
        message += ". The inputs and the weights are finite, so the activations overflow float16"
        fix = "train in bf16 or float32"
    elif kind == "weight" and not step.first:
        fix = "it was sound in the steps before, so look at the optimizer and at the code that changes it between steps"
    yield RULE.finding(severity, message, fix=fix, rows=rows, location=location, evidence=evidence)


def judge_dropped(step: DroppedStep, setup: Setup) -> Findings:
    yield RULE.warning(
        f"DeepSpeed has skipped this step, as a gradient is NaN or infinite (loss {step.loss:.4g}); the weights are "
        "unharmed, and learn nothing from such steps",
        fix=_FIX,
        rows=step.rows,
        evidence={"loss": str(step.loss)},
    )


def judge_skips(skips: SkippedSteps, setup: Setup) -> Findings:
    if skips.count == SKIPS_IN_A_ROW:
        yield RULE.warning(
            f"{skips.count} steps in a row were skipped for overflow in float16, so the weights are not being trained",
            fix="train in bf16 or float32; if the gradients are not finite there either, the error will name the cause",
            rows=skips.rows,
            evidence={"skipped": skips.count},
        )
