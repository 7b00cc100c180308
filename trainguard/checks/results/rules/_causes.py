"""What can be seen of why a model is no better than a constant."""

from collections.abc import Sequence
from math import isfinite, sqrt
from statistics import fmean, pvariance

from trainguard.checks.results.rules._chance import (
    GAIN_ERRORS,
    ONE_ANSWER,
    Verdict,
    best_before,
    is_clearly_better,
    ranks,
)
from trainguard.checks.update.rules._causes import EXTREME_LEARNING_RATE, USUAL_RATES, KnownCause, high_rate
from trainguard.core.facts.setup import Hyperparameters
from trainguard.core.results.log import TRAIN, Results
from trainguard.core.results.scores import Score
from trainguard.core.results.wording import named
from trainguard.core.rule import Setup

# Adam moves a weight by at most the learning rate in a step. A new head needs about this much in all.
MIN_DISTANCE, LOW_RATE = 1e-3, 5e-6
FEW_UPDATES, MIN_FALL = 500, 0.02

_INPUTS = {
    "constant": KnownCause(
        "all rows have the same input",
        "Check that the dataset and the collator pass each row's own input, and that truncation keeps what differs",
    ),
    "masked": KnownCause(
        "attention_mask hides the inputs", "Set attention_mask to 1 for real tokens, and to 0 only for padding"
    ),
}
CONSTANT_TARGETS = KnownCause(
    "all sampled training rows have the same target",
    "Print the labels of a few prepared rows, and correct the code that reads or encodes them",
)


def has_constant_targets(results: Results) -> bool:
    """Rows that are sorted by class have one target for a while, so every window counts, with its predictions."""
    scores = [each.score for each in results.splits.get(TRAIN, ()) if each.score]
    constant = all(score.gain is None and score.name != "loss" for score in scores)
    return bool(scores) and constant and len({score.answer for score in scores[1:]}) <= 1


def plain_cause(results: Results, setup: Setup) -> KnownCause | None:
    """One that leaves no hope for the rest of the run."""
    if has_constant_targets(results):
        return CONSTANT_TARGETS
    for split in results.splits:
        if (latest := results.current(split)) and latest.inputs:
            return _INPUTS[latest.inputs]
    given = setup.hyperparameters
    return high_rate(given) if (given.rate or 0) > EXTREME_LEARNING_RATE else None


def low_rate(given: Hyperparameters, steps: int) -> KnownCause | None:
    if given.adam and given.rate and given.rate < LOW_RATE and given.rate * steps < MIN_DISTANCE:
        return KnownCause(f"the learning rate of {given.rate:g} is too low", f"Raise it to {USUAL_RATES}")
    return None


def likely_cause(verdict: Verdict, results: Results, setup: Setup, losses: Sequence[float]) -> KnownCause | None:
    assert verdict.on is not None and verdict.on.score is not None
    score, given, steps = verdict.on.score, setup.hyperparameters, results.step
    later = [each for each in results.splits.get(verdict.on.split, ()) if each.step > verdict.on.step]
    if later and later[-1].score and is_clearly_better(later[-1].score):
        return KnownCause(
            f"an early checkpoint was kept, although step {later[-1].step:,} has {named(later[-1].score)}",
            "Check metric_for_best_model and greater_is_better, and how compute_metrics computes that metric",
        )
    if verdict.memorised and not verdict.on.inputs:
        return KnownCause(
            f"what it has learned holds only for the training rows, on which it has {named(verdict.memorised)}",
            "Check that each target belongs to its input, and that both splits are prepared in the same way",
        )
    if known := plain_cause(results, setup):
        return known
    if (best := best_before(verdict.on, results)) and best.score:
        return KnownCause(
            f"training has collapsed since step {best.step:,}, when it had {named(best.score)}",
            f"Start a new run with a lower learning rate, from the weights of step {best.step:,} or earlier. If the "
            "rows are sorted by label, shuffle them",
        )
    if score.task == "regression" and (score.gain or 0) < -1:
        return KnownCause(
            "the predictions have not reached the scale of the targets",
            "Standardize the targets to a mean of 0 and a standard deviation of 1",
        )
    if known := low_rate(given, steps):
        return known
    longer = "Train for more steps: raise num_train_epochs or max_steps, or lower the batch size"
    if setup.custom_loss and score.uniformity >= ONE_ANSWER:
        longer = f"{own_loss_advice(score)}. Then t{longer[1:]}"
    if is_falling(losses):
        return KnownCause(f"too few updates ({steps:,}), as the loss was still falling when the run ended", longer)
    if losses and ranks(score) and score.uniformity >= ONE_ANSWER and steps < FEW_UPDATES:
        return KnownCause(
            f"{steps:,} updates may be too few, as the probabilities have begun to follow the targets",
            f"{longer}. If that does not help, check that each target belongs to its input",
        )
    return high_rate(given) if results.pretrained else None


def own_loss_advice(score: Score) -> str:
    """The usual way in which a custom loss leads to one answer for all rows."""
    if score.task == "regression":
        return "Check that predictions and targets have the same shape in the loss, as (n, 1) and (n,) broadcast"
    return "Check that the loss gives a rare class no less weight than a common one"


def is_falling(losses: Sequence[float]) -> bool:
    """Whether the last third is below the middle one."""
    if (size := len(losses) // 3) < 4 or not all(map(isfinite, losses)):
        return False
    middle, last = losses[-2 * size : -size], losses[-size:]
    noise = sqrt((pvariance(middle) + pvariance(last)) / size)
    return fmean(middle) - fmean(last) > max(MIN_FALL * abs(fmean(middle)), GAIN_ERRORS * noise)
