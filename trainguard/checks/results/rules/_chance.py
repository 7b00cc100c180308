"""Whether measurements show a model that is better than chance, one that is not, or too little to tell."""

from collections.abc import Sequence
from math import hypot
from typing import Literal, NamedTuple

from trainguard.checks.results.facts.outcome import Examined
from trainguard.core.results.counts import ClassCounts
from trainguard.core.results.log import TRAIN, Measurement, Results
from trainguard.core.results.scores import MIN_JUDGED_ROWS, Score
from trainguard.core.rule import Setup

Standing = Literal["better", "unclear", "hidden", "chance"]
"""`hidden`: rare classes are never predicted, although the probabilities rank them."""

# In standard errors. Evidence for the model may be weak, and evidence against it must be strong.
GAIN_ERRORS, CERTAIN = 2.0, 3.0
# A model is at chance if a gain of this size is ruled out. Training batches see dropout and older weights.
USEFUL_GAIN, USEFUL_TRAINING_GAIN, USEFUL_R2 = 0.2, 0.15, 0.1
# Where the training rows are fitted this well, the model would be expected to do better than that.
FITTED_GAIN, EXPECTED_GAIN = 0.6, 0.22
# Among so few rare targets, a useful ranking may show only faintly.
FEW_RARE_TARGETS, FAINT = 100, 0.75
# Below the first, a gain does not count however certain it is. For a tagger, that holds below the second.
NEGLIGIBLE_GAIN, SMALL_GAIN = 0.02, 0.1
ONE_ANSWER, IMBALANCED = 0.98, 0.8
MAX_TOKEN_ERROR, WRONG_SCALE_R2, MIN_ROWS_FOR_CORRELATION = 0.0125, -0.25, 100
# As shares of the steps so far: older measurements say nothing of the model as it is.
RECENT, CURRENT = 0.7, 0.9
MIN_ROWS_PER_CLASS = 4
# A model that had at least this gain has collapsed once this share of it is ruled out.
HIGH_GAIN, LEFT_AFTER_COLLAPSE = 0.5, 0.5
# Below this, a gain on held-out rows may be the luck of a model that fits wrong targets.
REAL_GAIN = 0.3
# New rows show no sign of learning below this many standard errors.
NO_SIGN = 1.3
# That counts against the model if one error is at most the first, and says nothing above the second.
SMALL_ERROR, LARGE_ERROR = 0.11, 0.15


class Verdict(NamedTuple):
    standing: Standing
    on: Measurement | None = None
    memorised: Score | None = None
    """The score on training rows, where only that is good."""


def lowest_gain(score: Score | None) -> float:
    return 0.0 if score is None or score.gain is None else score.gain - CERTAIN * score.noise


def is_clearly_better(score: Score | None) -> bool:
    return score is not None and (score.gain or 0) > max(CERTAIN * score.error, SMALL_GAIN)


def has_learned(score: Score | None) -> bool:
    """Whether a model is worth going back to."""
    if score is None or not is_clearly_better(score):
        return False
    return score.task == "regression" or score.name == "loss" or (score.gain or 0) >= REAL_GAIN


def best_before(measurement: Measurement, results: Results) -> Measurement | None:
    """The best earlier measurement of the same split, if the model had learned by then."""
    known = results.splits.get(measurement.split, ())
    earlier = [each for each in known if each.step < measurement.step and has_learned(each.score)]
    return max(earlier, key=lambda each: lowest_gain(each.score), default=None)


def lost_gain(measurement: Measurement, results: Results) -> float:
    """The gain that the model surely had earlier, if that was high."""
    best = best_before(measurement, results)
    return gain if best and (gain := lowest_gain(best.score)) >= HIGH_GAIN else 0.0


def ranks(score: Score) -> bool:
    return score.ranking >= GAIN_ERRORS


def standing_of(measurement: Measurement, setup: Setup, useful: float = USEFUL_GAIN, lost: float = 0.0) -> Standing:
    """It takes fewer rows to see that a high gain is `lost` than that there never was a small one."""
    if (score := measurement.score) is None or (gain := score.gain) is None:
        return "unclear"
    if score.name == "loss":
        if gain + GAIN_ERRORS * score.error >= NEGLIGIBLE_GAIN:
            return "better" if gain > GAIN_ERRORS * score.error else "unclear"
        return "chance" if score.error <= MAX_TOKEN_ERROR else "unclear"
    if score.task == "regression":
        return _of_values(score, gain, setup)
    highest, tags = max(gain, 0) + GAIN_ERRORS * score.error, score.task == "tagging"
    if gain > GAIN_ERRORS * score.error and highest >= (SMALL_GAIN if tags else NEGLIGIBLE_GAIN):
        return "better"
    if renumbering(measurement):
        return "better"
    if ranks(score) and not tags:
        if score.uniformity < ONE_ANSWER:
            return "better"
        if score.majority >= IMBALANCED and score.task != "spans":
            return "hidden"
    rare = (1 - score.majority) * score.rows
    if score.ranking >= FAINT and score.majority >= IMBALANCED and rare < FEW_RARE_TARGETS and not tags:
        return "unclear"
    is_noisy = measurement.split == TRAIN and score.uniformity < ONE_ANSWER
    ruled_out = highest < max(USEFUL_TRAINING_GAIN if is_noisy else useful, LEFT_AFTER_COLLAPSE * lost)
    return "chance" if ruled_out and score.rows >= MIN_JUDGED_ROWS else "unclear"


def _of_values(score: Score, r2: float, setup: Setup) -> Standing:
    """The user's own code may rescale targets or outputs, so there only the correlation counts."""
    if score.rows < MIN_JUDGED_ROWS:
        return "better" if ranks(score) and r2 > 0 else "unclear"
    if not setup.library_pass:
        if ranks(score):
            return "better"
        if score.rows < MIN_ROWS_FOR_CORRELATION:
            return "unclear"
    elif ranks(score) and score.uniformity < ONE_ANSWER:
        return "chance" if r2 + CERTAIN * score.noise < WRONG_SCALE_R2 else "better"
    if r2 > max(GAIN_ERRORS * score.error, NEGLIGIBLE_GAIN):
        return "better"
    return "chance" if r2 + GAIN_ERRORS * score.error < USEFUL_R2 else "unclear"


def current(results: Results) -> list[Measurement]:
    """Each split's measurement of the model as it is."""
    step = results.step if results.kept_step is None else results.kept_step
    found = (results.current(split) for split in results.splits)
    return [each for each in found if each and each.score and each.step >= RECENT * step]


def counts_of_saved(examined: Examined) -> tuple[list[Measurement], Results]:
    """The run's own counts cover more rows, so they take the place of those of `verify` that agree with them."""
    own, recorded = examined.results, examined.recorded
    found = [each for split in own.splits if (each := own.current(split)) and each.score]
    if not found or recorded is None or own.step not in (recorded.step, recorded.kept_step):
        return found, own
    saved, larger = found[0], current(recorded)
    if not (alike := [each for each in larger if (each.split == TRAIN) == (saved.split == TRAIN)]):
        return [*larger, saved], recorded
    return (larger, recorded) if any(_agree(saved.score, each.score) for each in alike) else ([saved], own)


def _agree(first: Score | None, second: Score | None) -> bool:
    if first is None or second is None or first.gain is None or second.gain is None or first.name == "loss":
        return True
    return abs(first.gain - second.gain) <= (CERTAIN + 1) * hypot(first.error, second.error)


def verdict_of(measurements: Sequence[Measurement], results: Results, setup: Setup) -> Verdict:
    """Held-out rows decide where there are enough of them, and training rows otherwise."""
    training = Verdict("unclear")
    if trained := next((each for each in measurements if each.split == TRAIN), None):
        training = Verdict(standing_of(trained, setup, lost=lost_gain(trained, results)), trained)
    useful = EXPECTED_GAIN if training.on and lowest_gain(training.on.score) >= FITTED_GAIN else USEFUL_GAIN
    held_out = [Verdict(standing_of(each, setup, useful), each) for each in measurements if each.split != TRAIN]
    if _add_up_to_a_gain([training, *held_out]):
        return Verdict("unclear")
    if good := [each for each in held_out if each.standing in ("better", "hidden")]:
        return min(good, key=lambda each: each.standing != "better")
    if held_out and all(_is_only_memorised(each, training, results) for each in held_out):
        is_certain = all(each.on.score.error <= SMALL_ERROR for each in held_out if each.on and each.on.score)
        return Verdict("chance" if is_certain else "unclear", held_out[0].on, trained.score if trained else None)
    if not held_out or any(each.standing == "unclear" for each in held_out):
        looks_good = any((each.score.gain or 0) > USEFUL_GAIN for _, each, _ in held_out if each and each.score)
        return Verdict("unclear") if looks_good and training.standing == "chance" else training
    if training.standing in ("unclear", "chance") or training.on is None or held_out[0].on is None:
        return held_out[0]
    return _against_training(held_out[0].on, training.on, results) or training


def _add_up_to_a_gain(verdicts: list[Verdict]) -> bool:
    """Several splits may each show a gain that is too small to count alone."""
    scores = [each.on.score for each in verdicts if each.on and each.on.score]
    if len(scores) < 2 or any(each.standing in ("better", "hidden") for each in verdicts):
        return False
    if any(score.task in ("tagging", "regression") or score.uniformity >= ONE_ANSWER for score in scores):
        return False
    total = sum(score.gain / score.error for score in scores if score.gain and score.error)
    return bool(total > GAIN_ERRORS * len(scores) ** 0.5)


def _is_only_memorised(held_out: Verdict, training: Verdict, results: Results) -> bool:
    """Whether the model gains only on rows that it has seen before.

    In the first epoch, training rows are as new as held-out ones, so they add to a small evaluation set.
    """
    if training.standing != "better" or training.on is None or held_out.on is None or (results.epochs or 0) <= 1:
        return False
    held, trained, epoch = held_out.on.score, training.on.score, results.step / (results.epochs or 1)
    first = [each.score for each in results.splits.get(TRAIN, ()) if epoch / 2 <= each.step <= epoch and each.score]
    if not first or held is None or trained is None or held.task not in ("classification", "multi-label"):
        return False
    if held_out.on.step < CURRENT * training.on.step or best_before(held_out.on, results):
        return False
    if not _shows_no_sign(held) or not _shows_no_sign(first[-1]):
        return False
    is_apart = (trained.gain or 0) - (held.gain or 0) > GAIN_ERRORS * hypot(trained.noise, held.error)
    return is_apart or (held_out.standing == "chance" and held.ranking < FAINT)


def _shows_no_sign(score: Score) -> bool:
    if score.gain is None or score.error > LARGE_ERROR or score.majority >= IMBALANCED:
        return False
    return score.gain < NO_SIGN * score.error and score.ranking < NO_SIGN


def _against_training(held_out: Measurement, training: Measurement, results: Results) -> Verdict | None:
    """Held-out rows are at chance and training rows are not: a gain too small to show, or memorised targets."""
    held, trained = held_out.score, training.score
    assert held is not None and trained is not None
    if held.name == "loss" or held_out.step < CURRENT * training.step:
        return None
    if any(has_learned(each.score) for each in results.splits.get(held_out.split, ())):
        return None
    if held.task == "tagging" and (trained.gain or 0) < USEFUL_GAIN:
        return Verdict("chance", held_out)
    within_reach = max(held.gain or 0, 0) + (GAIN_ERRORS if held.uniformity < ONE_ANSWER else CERTAIN) * held.error
    # Rows that are seen for the first time cannot have been memorised, so their gain is real.
    is_fresh = results.epochs is not None and results.epochs <= 1
    if held.task == "regression":
        is_ruled_out = (held.gain or 0) + GAIN_ERRORS * held.error < NEGLIGIBLE_GAIN
    else:
        is_ruled_out = within_reach < SMALL_GAIN and held.ranking < FAINT
    if is_ruled_out and not is_fresh:
        return Verdict("chance", held_out, trained if (trained.gain or 0) > SMALL_GAIN else None)
    if (trained.gain or 0) - trained.noise <= max(within_reach, USEFUL_GAIN if is_fresh else SMALL_GAIN):
        return None
    return Verdict("chance", held_out, trained)


def renumbering(measurement: Measurement) -> tuple[dict[int, int], float] | None:
    """The class that is predicted for each target, and the accuracy that gives, if that is far above the real one."""
    counts, score = measurement.counts, measurement.score
    if not isinstance(counts, ClassCounts) or not counts.confusion or score is None or score.gain is None:
        return None
    usual = {
        target: row.index(max(row)) for target, row in enumerate(counts.confusion) if sum(row) >= MIN_ROWS_PER_CLASS
    }
    if len(usual) < 2 or len(set(usual.values())) < len(usual) or score.rows < MIN_JUDGED_ROWS:
        return None
    hits = sum(counts.confusion[target][predicted] for target, predicted in usual.items())
    accuracy, mended = hits / counts.items, hits - sum(counts.correct)
    # Rows whose verdict changes are coin flips at chance, and the best of many numberings was picked.
    changed = sum(counts.confusion[t][p] + counts.correct[t] for t, p in usual.items() if t != p)
    is_certain = mended > (CERTAIN + 1) * changed**0.5 and mended >= 0.7 * changed
    room = 1 - score.majority
    if not is_certain or accuracy - score.majority < room / 2 or mended / counts.items < USEFUL_GAIN * room:
        return None
    return {target: predicted for target, predicted in usual.items() if target != predicted}, accuracy
