"""`verify`'s answer to "did it learn?". The rules judge first, whether or not they are on, so it agrees with them."""

from collections import Counter
from math import hypot, sqrt
from statistics import fmean, stdev

from trainguard.checks.results.facts.examination import INPUT_USE_ERRORS, MIN_ROWS, Generated, InputUse
from trainguard.checks.results.facts.outcome import Examined
from trainguard.checks.results.rules import (
    _chance,
    generation_degenerate,
    inputs_ignored,
    no_better_than_baseline,
    worse_than_before,
)
from trainguard.checks.results.rules._chance import GAIN_ERRORS
from trainguard.core.findings import Finding, Withdrawal
from trainguard.core.report_data import Learned
from trainguard.core.results.log import TRAIN, Measurement, Results
from trainguard.core.results.run_length import is_trial, too_short
from trainguard.core.results.wording import named, rows_of
from trainguard.core.rule import Findings, Setup

# The shares by which the loss must fall: from the base model's on the same rows, or else from that of the first steps.
MIN_FALL, MIN_TRAINING_FALL = 0.01, 0.1
MIN_ROWS_PER_LABEL = 3
ENOUGH_ROWS = 32
"""As many held-out rows as a record keeps."""
_TRAIN_MORE, _CLEARER = "train longer, or tune the learning rate", "for a clear result, train longer"


def did_it_learn(
    examined: Examined, setup: Setup, use: InputUse | None = None, generated: Generated | None = None
) -> Learned:
    baseline = _severity(no_better_than_baseline.judge_saved(examined, setup))
    base = _severity(worse_than_before.judge_saved(examined, setup))
    inputs = _severity(inputs_ignored.judge(use, setup)) if use else None
    if baseline == "warning":
        return Learned("no", "it does not clearly beat a guess that ignores the input; see no-better-than-baseline")
    if base == "warning":
        return Learned("no", "training has made it worse than the base model; see worse-than-before")
    if use and inputs == "warning":
        return Learned("no", f"it makes too little use of its {use.noun}; see inputs-ignored")
    if base == "note":
        learned = Learned("unknown", "the held-out text is unlike the training text; see worse-than-before")
    elif use and inputs == "note" and not use.trained.shows_use(INPUT_USE_ERRORS):
        learned = Learned("unknown", f"it ignores its {use.noun}, which may be intended; see inputs-ignored")
    else:
        learned = _from_figures(examined, use, setup)
        if generated and learned.answer == "yes":
            learned = _label_doubt(generated) or learned
    if generated is None or _severity(generation_degenerate.judge(generated, setup)) != "warning":
        return learned
    faulty = "its generated answers are faulty; see generation-degenerate"
    return Learned("yes", f"{learned.reason}, but {faulty}") if learned.answer == "yes" else Learned("no", faulty)


def judged_instead(examined: Examined) -> Measurement | None:
    """The run's count of predictions on more rows of the same split, if the rules use it in place of `verify`'s."""
    (counts, source), saved = _chance.counts_of_saved(examined), examined.results.main
    if source is examined.results or saved is None or saved.score is None or saved.score.name == "loss":
        return None
    same = (each for each in counts if each.split == saved.split != TRAIN and each.score)
    return next((each for each in same if each.score and each.score.rows > saved.score.rows), None)


def _severity(results: Findings) -> str | None:
    found = (each for each in results if isinstance(each, Finding) and not isinstance(each, Withdrawal))
    return next((each.severity for each in found), None)


def _from_figures(examined: Examined, use: InputUse | None, setup: Setup) -> Learned:
    """No rule warns. For a yes, it must beat both the baseline and the model from which training began."""
    results = examined.results
    if (saved := results.main) is None or saved.score is None:
        return Learned("unknown", "the run's loss was not computed from labels, so there is no score to judge")
    if saved.score.gain is None:
        return Learned("unknown", "the rows all have the same target, so there is no baseline to beat")
    verdict = _chance.verdict_of(*_chance.counts_of_saved(examined), setup)
    if saved.score.name == "loss":
        on, doubt = saved, _loss_doubt(saved, results, setup) or _start_doubt(saved, examined) or _input_doubt(use)
        rival = "the baseline"
    elif verdict.on and (verdict.standing == "better" or (verdict.standing == "hidden" and not is_trial(results))):
        on, doubt, rival = verdict.on, _start_doubt(saved, examined), "chance"
    else:
        return _undecided(results, f"it is not clearly better than chance on {_rows(verdict.on or saved)}")
    if doubt:
        return doubt
    reason = f"it does better than {'the base model and ' * (results.base is not None)}{rival} on {_rows(on)}"
    if on is not saved and on.score is not None:
        reason = f"{reason}, where the run itself measured {named(on.score)}"
    if on.split == TRAIN:
        reason += " (it may have memorized those rows)"
    if verdict.standing == "hidden":
        reason += ", although it hardly ever predicts a rare class"
    return Learned("yes", reason)


def _loss_doubt(saved: Measurement, results: Results, setup: Setup) -> Learned | None:
    score = saved.score
    assert score is not None
    if not score.is_loss_above_baseline and _chance.standing_of(saved, setup) == "better":
        return None
    if (score.gain or 0) + GAIN_ERRORS * score.error >= 0:
        return _undecided(results, f"its loss is close to the baseline's on {_rows(saved)}")
    return _not_yet(results, saved, f"its loss is still worse than the baseline's on {_rows(saved)}")


def _start_doubt(saved: Measurement, examined: Examined) -> Learned | None:
    """A pretrained model may beat the baseline before any training."""
    results, score = examined.results, saved.score
    assert score is not None
    if (base := results.base) is None or (before := base.score) is None:
        if score.name != "loss" or results.pretrained is False or _has_fallen(examined.recorded or results):
            return None
        return Learned("unknown", "there is no base model to compare with, and the training loss has hardly fallen")
    if score.name != "loss" and (score.gain or 0) - (before.gain or 0) > GAIN_ERRORS * hypot(score.noise, before.noise):
        return None
    falls = [old - new for old, new in zip(base.losses, saved.losses, strict=False)]
    if len(falls) > 1:
        fall, margin, least = fmean(falls), GAIN_ERRORS * stdev(falls) / sqrt(len(falls)), MIN_FALL * fmean(base.losses)
        is_worse = score.value > before.value if score.name == "loss" else score.value < before.value
        if fall > max(margin, least) and not is_worse:
            return None
        if fall + margin < least:
            return _not_yet(results, saved, f"it does no better than the base model on {_rows(saved)}")
    return _undecided(results, f"it is not clearly better than the base model on {_rows(saved)}")


def _has_fallen(run: Results) -> bool:
    last = run.current(TRAIN)
    return bool(last and last.score and last.score.value < (1 - MIN_TRAINING_FALL) * (run.first_loss or 0))


def _input_doubt(use: InputUse | None) -> Learned | None:
    """The loss also falls if the model learns only what targets look like."""
    if use is None or use.trained.alike > inputs_ignored.NEARLY_CONSTANT or use.trained.shows_use(INPUT_USE_ERRORS):
        return None
    unclear = f"{len(use.trained)} rows do not show that it uses its {use.noun}"
    return _undecided(use.results, f"its loss is below the baseline's, but {unclear}")


def _label_doubt(generated: Generated) -> Learned | None:
    """If the answers are labels, the loss may fall for their form alone, so they must also be right."""
    wanted = [each.text.strip() for each in generated.wanted.each]
    counts = Counter(wanted)
    most = max(counts.values(), default=0)
    right = sum(a.text.strip() == b for a, b in zip(generated.trained.each, wanted, strict=True))
    if not 1 < len(counts) <= len(wanted) / MIN_ROWS_PER_LABEL or right > most:
        return None
    poor = f"it gets {right} of {len(wanted)} answers right, and the best fixed answer would get {most} right"
    poor = poor if right else f"none of its {len(wanted)} answers is right"
    reason = f"its loss is below the baseline's, but {poor}"
    if 2 * right < len(wanted) and not is_trial(generated.results):
        return Learned("no", f"{reason}; {_advice(generated.results, _TRAIN_MORE)}")
    return _undecided(generated.results, reason, rows_help=False)


def _not_yet(results: Results, on: Measurement, reason: str) -> Learned:
    if is_trial(results) or on.score is None or on.score.rows < MIN_ROWS:
        return _undecided(results, reason)
    return Learned("no", f"{reason}; {_advice(results, _TRAIN_MORE)}")


def _undecided(results: Results, reason: str, *, rows_help: bool = True) -> Learned:
    if is_trial(results):
        return Learned("too early", f"{reason}; {too_short(results)}")
    has_few = rows_help and (on := results.main) and on.score and on.score.rows < ENOUGH_ROWS
    advice = f"{_CLEARER}, or evaluate on at least {ENOUGH_ROWS} rows" if has_few else _CLEARER
    return Learned("unclear", f"{reason}; {_advice(results, advice)}")


def _advice(results: Results, usual: str) -> str:
    return "fix what the run warned about, and train again" if results.run_warned else usual


def _rows(measurement: Measurement) -> str:
    return rows_of(measurement, eval_as="held-out")
