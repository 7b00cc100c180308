"""A NaN or infinite gradient is about to be applied to the weights.

Why: one such update permanently ruins the weights and the optimizer's state. Trainer continues, logs the loss as 0.0,
and saves checkpoints full of NaN.

Every step is checked, with or without clipping, and the error is raised before the update. It is a warning if the loss
or the gradient norm is not finite but the gradients are, if the fp16 scaler skips 20 steps in a row, and if DeepSpeed
skips a step in bf16 or float32. A custom optimizer may skip the update, so there it is a warning first, and an error
right after the update if the weights are no longer finite.

The finding names the first of these that has such a value: an input, a weight, a module's output, or the gradient
nearest the loss. To find the module, the batch is run again. That is not done for a sharded model, nor for a model with
custom code on an accelerator that is quantised or has over 1 GiB of weights.

Example:
    loss = outputs.loss + distance.sqrt().mean()   # the gradient is infinite where distance is 0

Fix: start from the input, module or parameter that the finding names. Look for NaN in the rows, a division by zero, a
logarithm or square root of zero, an overflow in fp16, or a learning rate that is too high. After the first update,
the finding blames a rate above 0.01 (1 or more without Adam), unless the batch itself has such a value.

Quiet for: a step that the fp16 scaler skips, and the NaN loss of a batch with no target. It is skipped if the weights
are updated inside the backward pass, as with LOMO, layer-wise optimizers and DeepSpeed without ZeRO.

Reports: https://github.com/AnswerDotAI/ModernBERT/issues/233, https://github.com/sunwei925/LMM-EVQA/issues/2
"""

from math import isfinite

from trainguard.checks.update.facts.nonfinite import DroppedStep, NonfiniteStep, SkippedSteps
from trainguard.checks.update.rules._causes import EXTREME_LEARNING_RATE, KnownCause, half_weights, high_rate
from trainguard.core.findings import Severity
from trainguard.core.rule import Findings, Rule, Setup

# The scale starts at 2**16 and halves with each skip, so after this many even unscaled gradients would overflow.
SKIPS_IN_A_ROW = 20

_LOOK_FOR = "Look for a division by zero, a logarithm or square root of zero, or an overflow"
_FIX = f"{_LOOK_FOR} when the loss is computed for these rows"
_OTHER_PRECISION = (
    "Train in bf16 or float32. If the gradients are still not finite, trainguard will then name the cause"
)
_ORIGINS = {
    "input": ("The batch's {} already contains a NaN or infinity", "Repair these rows, or filter them out"),
    "weight": (
        "The weight {} already contains a NaN or infinity",
        "Load an undamaged checkpoint, or initialise this weight",
    ),
    "output": (
        "The first module to return a NaN or infinity is {}",
        "Look for an overflow or a division by zero in this module. Lower the learning rate, or use bf16 instead of "
        "fp16",
    ),
    "gradient": (
        "The affected parameter nearest the loss is {}",
        f"{_LOOK_FOR} between this parameter and the loss",
    ),
}

RULE = Rule(__name__, __doc__, "error", "warning")


def judge(step: NonfiniteStep, setup: Setup) -> Findings:
    severity, message = _conclusion(step)
    message += f" (loss {step.loss:.4g}" + (")" if step.norm is None else f", gradient norm {step.norm:.4g})")
    evidence = {"loss": str(step.loss), "gradient_norm": str(step.norm)}  # JSON has no NaN.
    fix, rows, location, kind = _FIX, step.rows, setup.custom_loss, None
    if (origin := step.origin) is not None:
        place, fix = _ORIGINS[kind := origin.kind]
        message += f". {place.format(origin.name)}"
        rows, location, evidence["origin"] = origin.rows or rows, origin.name, kind
    if known := _known_cause(step, kind, setup):
        message, fix = f"{message}. Likely cause: {known.cause}", known.fix
    elif kind == "weight" and not step.first:
        fix = "Check the optimizer and any code that changes this weight between steps, as it was finite before"
    yield RULE.finding(severity, message, fix=fix, rows=rows, location=location, evidence=evidence)


def judge_dropped(step: DroppedStep, setup: Setup) -> Findings:
    yield RULE.warning(
        f"DeepSpeed skipped this step because a gradient is NaN or infinite (loss {step.loss:.4g}). The weights are "
        "unharmed, but the model learns nothing from skipped steps",
        fix=_after_the_rate(_FIX, setup),
        rows=step.rows,
        evidence={"loss": str(step.loss)},
    )


def judge_skips(skips: SkippedSteps, setup: Setup) -> Findings:
    if skips.count == SKIPS_IN_A_ROW:
        yield RULE.warning(
            f"The model is not being trained: {skips.count} steps in a row were skipped because the gradients "
            "overflow float16",
            fix=_after_the_rate(_OTHER_PRECISION, setup),
            rows=skips.rows,
            evidence={"skipped": skips.count},
        )


def _conclusion(step: NonfiniteStep) -> tuple[Severity, str]:
    if not step.nonfinite_gradients:
        value = "gradient norm" if isfinite(step.loss) else "loss"
        return "warning", f"The {value} is NaN or infinite, although every gradient is finite"
    optimizer = f"The custom optimizer at {step.custom_optimizer}"
    if step.applied:
        return "error", f"{optimizer} has applied a NaN or infinite gradient to the weights"
    if step.custom_optimizer:
        return "warning", f"{optimizer} gets a NaN or infinite gradient, which ruins the weights unless it is skipped"
    return "error", "A NaN or infinite gradient is about to be applied to the weights"


def _extreme_rate(setup: Setup) -> KnownCause | None:
    """One update with it can make the next pass overflow, although the weights are still finite."""
    return high_rate(setup.hyperparameters) if (setup.hyperparameters.rate or 0) > EXTREME_LEARNING_RATE else None


def _after_the_rate(fix: str, setup: Setup) -> str:
    """For a skipped step, of which it is not known whether an update came before it."""
    known = _extreme_rate(setup)
    return f"{known.fix}. If that does not help, {fix[0].lower()}{fix[1:]}" if known else fix


def _known_cause(step: NonfiniteStep, origin: str | None, setup: Setup) -> KnownCause | None:
    given = setup.hyperparameters
    if step.no_targets and not isfinite(step.loss):
        return KnownCause(
            "all labels of this step are -100, so a loss that divides by the number of labels divides by zero",
            "Raise the maximum length so that the answers are not truncated, check that the answer marker is found, "
            "or filter out such rows",
        )
    known = half_weights(given) or (high_rate(given) if origin == "weight" else _extreme_rate(setup))
    if known and not step.first and origin != "input":
        return known
    if given.computes_in_half and not isfinite(step.loss) and origin not in ("input", "weight") and setup.model.library:
        cause = "the activations overflow float16, as the inputs and the weights are finite"
        return KnownCause(cause, "Train in bf16 or float32")
    return None
