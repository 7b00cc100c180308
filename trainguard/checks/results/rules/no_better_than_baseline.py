"""The model does no better than a constant answer: one class for all rows, no tags, the mean, or token frequencies.

Why: a model that has collapsed, or whose targets have nothing to do with its inputs, still has a falling loss and often
a high accuracy. The finding adds the cause where it can be seen: constant targets, constant or masked inputs, memorized
targets, a collapse, the learning rate, or a loss that was still falling when the run ended.

The gain over chance is 0 for any model that ignores its input and 1 for a perfect one; for two classes, it is the true
positive rate less the false positive rate. It is reported if, on 24 rows or more, the gain is within two standard
errors of 0 and clearly below a limit. The limit is 0.2 on the evaluation set, 0.22 if the training rows are memorized,
and 0.15 on training batches. For regression, it is an R2 of 0.1. If the model earlier had a gain of 0.5 or more on
training batches, the limit is half of that earlier gain.

The evaluation set decides if it is large enough, and the latest training batches otherwise. A small evaluation set will
do if the model has only memorized: the first epoch showed no gain, and the gain on training rows is now two standard
errors above that on evaluation rows. With two classes and fewer than about 85 evaluation rows, that is a note.

A language model's baseline is the entropy of the target tokens. It is reported if its training loss has stopped
falling, and is less than 2% below that baseline. One of three things must also hold: it was better before, it has had
1,000 updates, or trainguard has found a cause, such as constant inputs. Until then, more training may still help.

A warning comes before the end if a model that had learned has collapsed, or if a cause is found. A slow start looks
like a model that will never learn, so otherwise it waits for a quarter of the run, between 200 and 2,000 updates, or
for half of a shorter one if a pretrained model has a high learning rate. With rare classes (20% of the targets or
less), it waits twice as long.

The warning becomes a note if the model recovers. A trial run, of fewer than 16 updates, or fewer than 100 and a
quarter of an epoch, gets at most a note. So does a model that never predicts the rare classes but ranks them better
than chance.

Example:
    TrainingArguments(learning_rate=5e-2)   # the classifier predicts one class

Fix: follow the cause that the finding names. Otherwise, print a few prepared rows with their targets.

Quiet for: class imbalance where the rare classes are found; noisy labels; a small gain; extreme targets, if
the other rows are predicted in the right order; too few rows to tell;
contrastive, preference and reinforcement learning losses.
"""

from collections.abc import Sequence

from trainguard.checks.results.facts.outcome import Ended, Examined, Measured
from trainguard.checks.results.rules import _causes, _chance
from trainguard.checks.results.rules._chance import ONE_ANSWER, Verdict
from trainguard.checks.update.rules._causes import high_rate
from trainguard.core.findings import Finding, Severity
from trainguard.core.results.log import TRAIN, Measurement, Results
from trainguard.core.results.run_length import MIN_LANGUAGE_UPDATES, MIN_UPDATES, is_trial
from trainguard.core.results.scores import MIN_JUDGED_ROWS, Score
from trainguard.core.results.wording import baseline_of, figure, named, rows_of
from trainguard.core.rule import Findings, Rule, Setup

MIN_NOTED_UPDATES, MIN_NOTED_ROWS = 8, 96
MIN_SHUFFLED_ROWS = 512
MIN_WAIT, SHORT_WAIT, USUAL_WAIT, MAX_WAIT = 32, 100, 200, 2000
MEMORISED_GAIN = 0.5

_NO_COUNTS = "no predictions could be compared with labels"
_MAY_IMPROVE = "the loss is not yet below the baseline, but nothing shows that more training would not get it there"
_TOO_LITTLE = "there were too few updates or rows to tell the model from a constant"
_CAUSES = (
    *("learning-rate-zero", "nothing-trainable", "nothing-supervised", "weights-not-updating", "nonfinite-update"),
    *("labels-degenerate", "inputs-degenerate", "random-weights-frozen", "saved-model-differs"),
    "metric-disagrees",
)

RULE = Rule(
    __name__,
    __doc__,
    "warning",
    "note",
    otherwise=_NO_COUNTS,
    commands=("check", "run", "verify"),
    once=True,
    suppressed_by=_CAUSES,
    judges_weights=True,
)


def judge_progress(measured: Measured, setup: Setup) -> Findings:
    results, latest = measured.results, measured.latest
    verdict = _verdict(_chance.current(results), results, setup)
    if verdict.standing == "better":
        # Among many looks, one will show a faint gain by chance. The end of the run decides on those.
        if verdict.on and _chance.is_clearly_better(verdict.on.score):
            yield _recovery(verdict)
    elif verdict.standing == "chance" and _is_overdue(verdict, results, setup):
        yield _finding("warning", verdict, results, setup)
    else:
        yield RULE.not_applicable(_TOO_LITTLE if latest.score else _NO_COUNTS)


def judge_end(ended: Ended, setup: Setup) -> Findings:
    yield from _conclude(_chance.current(ended.results), ended.results, setup, ended.losses)


def judge_saved(examined: Examined, setup: Setup) -> Findings:
    yield from _conclude(*_chance.counts_of_saved(examined), setup)


def _conclude(found: list[Measurement], results: Results, setup: Setup, losses: Sequence[float] = ()) -> Findings:
    verdict, is_short = _verdict(found, results, setup), is_trial(results)
    score = verdict.on and verdict.on.score
    if verdict.standing == "better":
        yield _recovery(verdict)
    elif score and verdict.standing == "hidden" and not is_short:
        yield _recovery(verdict)
        yield _threshold_note(verdict, score)
    elif score and verdict.standing == "chance" and score.name == "loss":
        if not _is_stuck_language_model(results, setup, losses):
            yield RULE.not_applicable(_MAY_IMPROVE)
        else:
            yield _finding("warning", verdict, results, setup, losses)
    elif score and verdict.standing == "chance" and not is_short:
        yield _finding("warning", verdict, results, setup, losses)
    elif score and verdict.standing == "chance" and results.step >= MIN_NOTED_UPDATES and score.rows >= MIN_NOTED_ROWS:
        yield _finding("note", verdict, results, setup, losses)
    elif verdict.memorised and not is_short:
        yield _memorised_note(verdict)
    elif found and not is_short and all(map(_is_above_baseline, found)):
        yield RULE.not_applicable(_MAY_IMPROVE)
    elif is_short or not any(each.score and each.score.rows >= MIN_JUDGED_ROWS for each in found):
        yield RULE.not_applicable(_TOO_LITTLE if results.main else _NO_COUNTS)
    elif any(each.score and (each.score.gain or 0) > each.score.error for each in found):
        yield RULE.withdrawal("The model was no better than a constant answer, and may have a small gain now", None)


def _is_above_baseline(measurement: Measurement) -> bool:
    return (score := measurement.score) is not None and score.is_loss_above_baseline and (score.gain or 0) < 0


def _verdict(found: list[Measurement], results: Results, setup: Setup) -> Verdict:
    """Constant targets have no gain to measure, as the constant is perfect."""
    verdict = _chance.verdict_of(found, results, setup)
    if verdict.standing != "unclear" or verdict.on is None or not _causes.has_constant_targets(results):
        return verdict
    score = verdict.on.score
    assert score is not None
    # The correct choice may always come first, where the classes are not those of a head.
    has_classes = score.task in ("multi-label", "regression") or (setup.model.classes or 0) > 1
    is_fair = (results.epochs or 0) >= 1 or (setup.hyperparameters.shuffled and score.rows >= MIN_SHUFFLED_ROWS)
    others_vary = any(each.score and each.score.gain is not None for each in found)
    is_certain = has_classes and is_fair and score.rows >= MIN_JUDGED_ROWS and not others_vary
    return Verdict("chance", verdict.on) if is_certain else verdict


def _is_overdue(verdict: Verdict, results: Results, setup: Setup) -> bool:
    """Whether a slow start no longer explains it. The last step is left to `judge_end`, which knows more."""
    assert verdict.on is not None and verdict.on.score is not None
    score, step, planned = verdict.on.score, results.step, results.planned
    if is_trial(results) or results.kept_step is not None or step >= (planned or step + 1):
        return False
    if _chance.ranks(score) or (score.task == "regression" and (score.gain or 0) < -1):
        return False
    if score.name == "loss" and not _is_stuck_language_model(results, setup):
        return False
    if verdict.memorised and (verdict.memorised.gain or 0) < MEMORISED_GAIN:
        return False
    earlier = [each for each in results.splits[verdict.on.split] if each.step < verdict.on.step and each.score]
    if any(_chance.is_clearly_better(each.score) for each in earlier):
        is_plain = score.uniformity >= ONE_ANSWER or _chance.lost_gain(verdict.on, results) > 0
        return is_plain or _are_no_better(earlier[-1:], setup)
    if _causes.plain_cause(results, setup):
        return step >= min((planned or 0) / 4, SHORT_WAIT)
    wait = min(max((planned or 0) / 4, USUAL_WAIT), MAX_WAIT)
    if planned and results.pretrained and high_rate(setup.hyperparameters):
        wait = min(wait, max(planned / 2, MIN_WAIT))
    wait *= 2 if score.majority >= _chance.IMBALANCED else 1
    # Among many looks at a model with a small gain, one will be at chance, but hardly three in a row.
    is_steady = _are_no_better(earlier[-2:], setup, doubts=score.uniformity >= ONE_ANSWER)
    return step >= max(wait, setup.hyperparameters.warmup + MIN_UPDATES) and is_steady


def _are_no_better(looks: list[Measurement], setup: Setup, *, doubts: bool = False) -> bool:
    """Looks at too few rows to tell count with `doubts`, or if together they show no gain."""
    scores = [each.score for each in looks if each.score and each.score.gain is not None]
    is_level = len(scores) == len(looks) and sum((score.gain or 0) - score.error / 2 for score in scores) <= 0
    allowed = {"chance", "unclear"} if doubts or is_level else {"chance"}
    return {_chance.standing_of(each, setup) for each in looks} <= allowed


def _is_stuck_language_model(results: Results, setup: Setup, losses: Sequence[float] = ()) -> bool:
    """Token frequencies are the first thing that a new model learns, so it may be there for a while."""
    training = [each for each in results.splits.get(TRAIN, ()) if each.score]
    if is_trial(results) or len(training) < 2 or _chance.standing_of(training[-1], setup) != "chance":
        return False
    before, now = (each.score.value for each in training[-2:] if each.score)
    if now < (1 - _causes.MIN_FALL) * before or _causes.is_falling(losses):
        return False
    has_lost = any(_chance.is_clearly_better(each.score) for each in training)
    has_lost |= (results.first_loss or now) < min((training[-1].score and training[-1].score.constant) or 0, now / 2)
    return results.step >= MIN_LANGUAGE_UPDATES or has_lost or _causes.plain_cause(results, setup) is not None


def _finding(
    severity: Severity, verdict: Verdict, results: Results, setup: Setup, losses: Sequence[float] = ()
) -> Finding:
    assert verdict.on is not None and verdict.on.score is not None
    on, score = verdict.on, verdict.on.score
    evidence = {"figure": score.name, "value": score.value, "baseline": score.constant, "rows": score.rows}
    fix = "Print a few prepared rows, and check that each target belongs to its input. Then train for more steps"
    if setup.custom_loss and score.uniformity >= ONE_ANSWER:
        fix = f"{_causes.own_loss_advice(score)}, and that each target belongs to its input"
    elif score.task == "spans":
        fix = "Check that start_positions to end_positions decode to the answer in a few rows. Then train for longer"
    if score.gain is None:
        message = f"The model can only learn a constant: all {rows_of(on)} that were sampled have the same target"
        fix = _causes.CONSTANT_TARGETS.fix
    else:
        message = f"{_symptom(score, results)}: {named(score)} on {rows_of(on)} after {on.step:,} updates"
        if score.task not in ("tagging", "regression"):
            message += f", and {baseline_of(score)} scores {figure(score.name, score.constant or 0)}"
            if score.constant is not None and (
                score.value < score.constant if score.name == "loss" else score.value > score.constant
            ):
                message += ". That lead is too small to count"
        if severity == "note":
            message, fix = f"{message}. The run may be too short to learn", "Train for more steps to judge the model"
        elif known := _causes.likely_cause(verdict, results, setup, losses):
            message, fix = f"{message}. Likely cause: {known.cause}", known.fix
    return RULE.finding(severity, message, fix=fix, split=on.split, evidence=evidence)


def _symptom(score: Score, results: Results) -> str:
    if score.uniformity < ONE_ANSWER:
        rival = {"tagging": "chance", "regression": baseline_of(score)}.get(score.task, "a constant answer")
        return f"The model does no better than {rival}"
    every = "every" if score.uniformity == 1 else "nearly every"
    if score.task == "regression":
        return "The model predicts nearly the same value for every row"
    if score.answer is None:
        return f"The model predicts the same set of labels for {every} row"
    if score.task == "spans":
        return f"The model places the answer at token {score.answer:,} in {every} row"
    answer = results.class_name(score.answer)
    return f"The model predicts one class, {answer!r}, for {every} {'token' if score.task == 'tagging' else 'row'}"


def _threshold_note(verdict: Verdict, score: Score) -> Finding:
    assert verdict.on is not None
    return RULE.note(
        f"The model hardly ever predicts a rare class, although its probabilities rank the rows better than chance: "
        f"{named(score)} on {rows_of(verdict.on)}, where {1 - score.majority:.1%} of the targets are of a rare class",
        fix="Choose a lower decision threshold on held-out rows, or weight the rare classes in the loss",
        split=verdict.on.split,
    )


def _memorised_note(verdict: Verdict) -> Finding:
    assert verdict.on is not None and verdict.on.score is not None and verdict.memorised is not None
    return RULE.note(
        f"The model may only have memorized its targets: it has {named(verdict.memorised)} on training rows, and "
        f"{named(verdict.on.score)} on {rows_of(verdict.on)}, which guessing could reach too",
        fix="Check that each target belongs to its input, and evaluate on 200 rows or more",
        split=verdict.on.split,
    )


def _recovery(verdict: Verdict) -> Finding:
    assert verdict.on is not None and verdict.on.score is not None
    now = f"{named(verdict.on.score)} on {rows_of(verdict.on)} after {verdict.on.step:,} updates"
    return RULE.withdrawal(f"The model was no better than a constant answer, and has recovered: {now}", None)
