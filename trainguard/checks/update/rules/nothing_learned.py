"""The run ends where it began: the loss and the weights have barely changed, or a classifier is still at chance.

Why: a learning rate that is too low, or too few updates, gives a model that behaves like its base model, and nothing
fails. A learning rate that is too high can make a classifier collapse and predict the same for every input.

At the end of a run, it is reported if no sampled tensor has moved by 2e-5 (root mean square), the loss started at 0.05
or more, and the loss has not fallen by more than 2% and more than twice its noise. `check` reports Adam runs in which
steps times learning rate is below 2e-5. Both are notes in a trial run of fewer than 24 steps.

A classifier has collapsed if, after at least 48 steps, its loss is above 95% of the loss from predicting the class
frequencies. That is a warning if the learning rate is above 0.01, or if the model came from `from_pretrained` and the
learning rate is at least 1e-3 (5e-3 for an adapter). Optimizers other than Adam need a learning rate of at least 1. If
it is unknown how the model was loaded, as in transformers 4.57, the second case is a note.

Example:
    TrainingArguments(learning_rate=1e-8)

Fix: raise the learning rate to about 2e-5, or 2e-4 for an adapter, or train for more steps.

Quiet for: a loss that starts near zero; resumed runs; losses that are not computed from labels, which may stay flat by
design.
"""

from dataclasses import dataclass
from math import sqrt
from statistics import fmean, pvariance

from trainguard.checks.update.facts.losses import LossHistory
from trainguard.checks.update.facts.weights import Displacement, PlannedUpdates
from trainguard.checks.update.rules._causes import EXTREME_LEARNING_RATE, USUAL_RATES, high_rate
from trainguard.core.findings import Severity
from trainguard.core.rule import Findings, Rule, Setup

MAX_AVERAGED_LOSSES = 64
MIN_STEPS_FOR_WARNING, MIN_STEPS_FOR_COLLAPSE = 24, 48
# Pretrained weights are around 0.02, and a light fine-tune moves them by a few thousandths of that.
MIN_DISTANCE = 2e-5
MIN_FIRST_LOSS, MIN_RELATIVE_DROP, MAX_SHARE_OF_BASELINE = 0.05, 0.02, 0.95
# From this learning rate on, the advice is to train for longer instead of raising it.
HIGH_USUAL_RATE = 2e-4

_TOO_SHORT = "the run had fewer than 3 updates with a finite loss"
_CAUSES = (
    *("learning-rate-zero", "nothing-trainable", "nothing-supervised", "weights-not-updating", "nonfinite-update"),
    *("optimizer-misses-parameters", "low-precision-updates-lost", "config-value-implausible", "loss-diverged"),
    *("gradients-mishandled", "schedule-misfits-run", "inputs-degenerate", "softmax-twice", "config-conflict"),
)


@dataclass
class EndOfRun:
    displacement: Displacement | None = None


RULE = Rule(__name__, __doc__, "warning", "note", state=EndOfRun, suppressed_by=_CAUSES)


def judge_plan(plan: PlannedUpdates, setup: Setup, end: EndOfRun) -> Findings:
    if 0 < (distance := plan.steps * plan.learning_rate) < MIN_DISTANCE:
        yield RULE.finding(
            _severity(plan.steps),
            f"The model will learn almost nothing: {plan.steps:,} updates at a learning rate of "
            f"{plan.learning_rate:g} move no weight by more than {distance:.1g}",
            fix=_fix(plan.learning_rate),
            location="args.learning_rate",
            evidence={"steps": plan.steps, "rate": plan.learning_rate},
        )


def note_displacement(displacement: Displacement, setup: Setup, end: EndOfRun) -> Findings:
    """The losses follow. Until there are enough of them, the rule has not been checked."""
    end.displacement = displacement
    yield RULE.not_applicable(_TOO_SHORT)


def judge_losses(history: LossHistory, setup: Setup, end: EndOfRun) -> Findings:
    """If no displacement came before, its monitor has already said why."""
    moved, end.displacement = end.displacement, None
    if moved is None or not (size := min(len(history.losses) // 3, MAX_AVERAGED_LOSSES)):
        yield RULE.not_applicable(_TOO_SHORT)
        return
    first, last, steps = history.losses[:size], history.losses[-size:], history.last_step
    began, ended = fmean(first), fmean(last)
    noise = sqrt((pvariance(first) + pvariance(last)) / size)
    has_fallen = max(began, fmean(first[:3]) - 2 * noise) - ended > max(MIN_RELATIVE_DROP * began, 2 * noise)
    losses = f"the loss went from {began:.3g} to {ended:.3g} in {steps:,} updates"
    evidence = {"began": began, "ended": ended, "steps": steps, "displacement": moved.distance}
    baseline, given = moved.baseline_loss, setup.hyperparameters
    at_chance = baseline and ended > MAX_SHARE_OF_BASELINE * baseline and steps >= MIN_STEPS_FOR_COLLAPSE
    rate_explains_it = moved.pretrained or (given.rate or 0) > EXTREME_LEARNING_RATE
    if moved.distance < MIN_DISTANCE and began >= MIN_FIRST_LOSS and not has_fallen:
        cause, fix = _why_unchanged(setup)
        message = f"The model learned almost nothing, because {cause}: {losses}"
        message += f", and no weight tensor moved by more than {moved.distance:.1g} (root mean square)"
        yield RULE.finding(_severity(steps), message, fix=fix, evidence=evidence)
    elif at_chance and (rate_explains_it or moved.pretrained is None) and (known := high_rate(given)):
        yield RULE.finding(
            "warning" if rate_explains_it else "note",
            f"The classifier does no better than guessing: {losses}, and predicting the class frequencies scores "
            f"{baseline:.3g}. Likely cause: {known.cause}",
            fix=known.fix,
            evidence=evidence,
        )


def _why_unchanged(setup: Setup) -> tuple[str, str]:
    given = setup.hyperparameters
    if given.clip is not None and given.clip < 1e-4:
        return f"the gradients are clipped to a norm of {given.clip:g}", "Set max_grad_norm to 1.0"
    if given.rate is None:
        return "the optimizer's steps are too small", "Raise the learning rate, or the optimizer's equivalent of it"
    too_low = f"the learning rate of {given.rate:g} is too low"
    if not given.adam:
        return f"{too_low} for this optimizer", "Raise the learning rate, or use AdamW"
    if given.rate >= HIGH_USUAL_RATE:
        return f"the run is too short for a learning rate of {given.rate:g}", _fix(given.rate)
    return f"{too_low} for so few steps", _fix(given.rate)


def _fix(learning_rate: float) -> str:
    return "Train for more steps" if learning_rate >= HIGH_USUAL_RATE else f"Raise the learning rate to {USUAL_RATES}"


def _severity(steps: int) -> Severity:
    return "note" if steps < MIN_STEPS_FOR_WARNING else "warning"
