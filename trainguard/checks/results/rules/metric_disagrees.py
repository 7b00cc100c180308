"""A metric is stuck or at chance while the predictions are good, or the evaluation's classes are numbered differently.

Why: a bug in `compute_metrics` makes a good model look useless. If that metric selects the best checkpoint or stops
the run early, a worse model is kept. If each split builds its own label map, the model is right and the labels are not.

trainguard counts the same predictions itself. They are good if their gain over chance (see `no-better-than-baseline`)
is at least 0.3 after subtracting three standard errors, or 0.7 for a tagger, whose entity scores are lower than its
token scores. For a classifier's accuracy and F1, any gain of three standard errors is enough. Accuracy, F1, AUC,
correlations and exact match are then reported if they are at chance, and 0.25 below every usual way to compute them.
These and `metric_for_best_model` are also reported if they have one value in 3 evaluations while the gain changes by
0.2, and so are precision, recall and the like if that value is 0. `metric_for_best_model` is reported if it stays at 0.
For a language model, BLEU, ROUGE and error rates are reported if they keep one value while the loss halves to below
0.5. Another numbering is reported if it would remove at least half of a constant answer's errors, and the training
batches have no such pattern.

Example:
    {"accuracy": (predictions.argmax() == labels).mean()}   # over the whole array

Fix:
    {"accuracy": (predictions.argmax(-1) == labels).mean()}

Quiet for: metrics in percent; entity F1 below token F1; macro averages with rare classes; metrics with other names;
a metric that stays perfect.
"""

from collections.abc import Iterator
from math import hypot, isnan

from trainguard.checks.results.facts.outcome import Measured
from trainguard.checks.results.rules._chance import GAIN_ERRORS, is_clearly_better, lowest_gain, renumbering
from trainguard.checks.results.rules._metrics import kind_of
from trainguard.core.findings import Finding
from trainguard.core.results.counts import ClassCounts
from trainguard.core.results.log import TRAIN, Measurement, Results
from trainguard.core.results.scores import MIN_JUDGED_ROWS, Score, f1, f1_without_majority
from trainguard.core.results.wording import figure, named, rows_of
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import some

GOOD_GAIN, GOOD_TAGGING_GAIN, MIN_GAP, NEAR_CHANCE = 0.3, 0.7, 0.25, 0.1
MIN_EVALUATIONS, MIN_CHANGE, MAX_LOSS = 3, 0.2, 0.5

_NOTHING = "no evaluation had predictions that could be compared with its labels or metrics"

RULE = Rule(__name__, __doc__, "warning", otherwise=_NOTHING, once=True, suppressed_by=("label-names-disagree",))


def judge(measured: Measured, setup: Setup) -> Findings:
    results, latest, score = measured.results, measured.latest, measured.latest.score
    known = [name for name in latest.metrics if kind_of(name) or results.is_chosen(latest.split, name)]
    has_matrix = isinstance(latest.counts, ClassCounts) and latest.counts.confusion
    if latest.split == TRAIN or score is None or not (known or has_matrix):
        yield RULE.not_applicable(_NOTHING)
        return
    finding = _other_numbering(latest, score, results, setup)
    if finding := finding or next(_wrong_metrics(known, latest, score, results), None):
        yield finding


def _other_numbering(latest: Measurement, score: Score, results: Results, setup: Setup) -> Finding | None:
    """The user's own loss may renumber the labels, and then the training batches show the same pattern."""
    training = results.current(TRAIN)
    is_taught_so = setup.library_pass or (training and is_clearly_better(training.score) and not renumbering(training))
    if not is_taught_so or not results.step or not (found := renumbering(latest)):
        return None
    pairs = [f"{results.class_name(target)!r} as {results.class_name(said)!r}" for target, said in found[0].items()]
    return RULE.warning(
        f"The {latest.split} labels seem to be numbered differently from the training labels: the model predicts "
        f"{some(pairs)}. It has {named(score)} on {rows_of(latest)}, and under its own numbering an accuracy of "
        f"{found[1]:.1%}",
        fix="Build one label2id from the sorted class names, and use it for every split",
        split=latest.split,
        evidence={"predicted_for_target": {str(target): said for target, said in found[0].items()}},
    )


def _wrong_metrics(names: list[str], latest: Measurement, score: Score, results: Results) -> Iterator[Finding]:
    for name in sorted(names, key=lambda name: not results.is_chosen(latest.split, name)):
        value = latest.metrics[name]
        if change := _change_while_stuck(name, latest, score, results):
            message = f"The metric {name!r} is stuck at {value:.3g} while the predictions change: {change}"
        elif _is_at_chance(name, latest, score) or _selects_by_zero(name, latest, score, results):
            message = f"The metric {name!r} is {value:.3g} although the predictions are good: they have {named(score)}"
        else:
            continue
        selects = ". This metric selects the best checkpoint" if results.is_chosen(latest.split, name) else ""
        yield RULE.warning(
            f"{message} on {rows_of(latest)}{selects}",
            fix=f"Correct how compute_metrics computes {name!r}: check the axis of argmax, the shapes of predictions "
            "and labels, and that labels of -100 are left out",
            location="compute_metrics",
            split=latest.split,
            evidence={"metric": name, "value": value, "figure": score.name, "counted": score.value},
        )


def _is_good(score: Score) -> bool:
    return score.rows >= MIN_JUDGED_ROWS and lowest_gain(score) >= (
        GOOD_TAGGING_GAIN if score.task == "tagging" else GOOD_GAIN
    )


def _change_while_stuck(name: str, latest: Measurement, score: Score, results: Results) -> str | None:
    value, kind = latest.metrics[name], kind_of(name)
    series = [each for each in results.splits.get(latest.split, ()) if name in each.metrics and each.score]
    if len(series) < MIN_EVALUATIONS or any(each.metrics[name] != value for each in series):
        return None
    first = series[0].score
    assert first is not None
    if score.name == "loss":
        is_perfect = value == 0 if kind == "error rate" else value in (1, 100)
        has_changed = (
            kind in ("overlap", "error rate") and not is_perfect and score.value < min(first.value / 2, MAX_LOSS)
        )
    else:
        # A metric of the ranking or of the top few may be perfect from the start, and one of whole rows stay at 0.
        may_stay = value in (1, 100) and kind not in ("accuracy", "f1")
        may_stay |= kind == "share" and value != 0 and not results.is_chosen(latest.split, name)
        may_stay |= value == 0 and score.task == "multi-label" and kind != "f1"
        change = (score.gain or 0) - (first.gain or 0)
        has_changed = change > max(MIN_CHANGE, GAIN_ERRORS * hypot(score.noise, first.noise)) and _is_good(score)
        has_changed &= not may_stay
    values = f"from {figure(first.name, first.value)} to {figure(score.name, score.value)}"
    return f"their {score.name} went {values}" if has_changed else None


def _selects_by_zero(name: str, latest: Measurement, score: Score, results: Results) -> bool:
    """Whatever it measures, a metric that stays at 0 cannot select a checkpoint."""
    series = [each.metrics[name] for each in results.splits.get(latest.split, ()) if name in each.metrics]
    is_zero = len(series) >= MIN_EVALUATIONS and not any(series) and results.greater_is_better
    return is_zero and results.is_chosen(latest.split, name) and score.name != "loss" and _is_good(score)


def _is_at_chance(name: str, latest: Measurement, score: Score) -> bool:
    kind, value, counts = kind_of(name), latest.metrics[name], latest.counts
    # These come from the very predictions that were counted, so a gap between the two is not noise.
    is_same_count = score.task == "classification" and kind in ("accuracy", "f1") and score.rows >= MIN_JUDGED_ROWS
    if kind is None or score.name == "loss" or not (is_clearly_better(score) if is_same_count else _is_good(score)):
        return False
    if isnan(value):  # An AUC is undefined if a class is missing.
        return kind in ("accuracy", "f1")
    value = value / 100 if value > 1 else value
    if kind == "correlation":
        return value <= NEAR_CHANCE and (score.task == "regression" or score.majority < 0.9)
    if not isinstance(counts, ClassCounts):
        return False
    if kind == "auc":
        return value <= 0.5 + NEAR_CHANCE / 2
    if counts.task != "classification":  # Whole entities, answers and rows are harder to get right than their parts.
        return value == 0 and (kind == "f1" or (kind == "exact match" and counts.task == "spans"))
    if kind not in ("accuracy", "f1"):
        return False
    return value <= score.majority + NEAR_CHANCE and value <= min(_usual_values(kind, counts)) - MIN_GAP


def _usual_values(kind: str, counts: ClassCounts) -> list[float]:
    """Micro and macro averages, and for F1 that of the rare or the positive class."""
    classes = [each for each in zip(counts.correct, counts.targets, counts.predicted, strict=True) if any(each)]
    accuracy = sum(counts.correct) / counts.items
    if kind == "accuracy":
        return [accuracy, sum(correct / targets for correct, targets, _ in classes if targets) / len(classes)]
    each = [f1(*figures) for figures in classes]
    binary = each if len(classes) == 2 else []
    return [accuracy, sum(each) / len(counts.targets), f1_without_majority(counts), *binary]
