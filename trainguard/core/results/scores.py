"""Turns counts into a figure beside its baseline, and into a gain over chance with its standard error."""

from dataclasses import dataclass
from itertools import accumulate
from math import inf, isfinite, sqrt
from statistics import fmean

from trainguard.core.results.counts import ClassCounts, Counts, TokenCounts, ValueCounts

MIN_JUDGED_ROWS = 24
"""A score on fewer rows cannot show that a model is at chance."""
# Finding none of n items leaves a rate of up to 3/n possible, which is two errors of this size.
_SMALLEST_ERROR = 1.5
# The tokens or labels of one row are not independent. At most this many of its rarer ones count as if they were.
_ITEMS_PER_ROW = 2
# Outputs that hardly move can still correlate with the targets. They must move by this share of the targets' variance.
_MIN_SLOPE = 0.1
# Predicted values are all alike below this share of the targets' variance, and constant below this of their own square.
_ALIKE, _CONSTANT = 0.0025, 1e-6
# At chance, each of a series of overlapping pairs adds this variance. As a second test, it needs more standard errors.
_ORDERING_VARIANCE, _CLEAR_ORDERING = 11 / 9, 3.0
# A variance below this share of the mean square is rounding.
_ROUNDING = 1e-9
# The entropy of a sample is too low, on natural text by up to this many nats times the share of distinct tokens.
_ENTROPY_BIAS = 3.0
_TOKEN_LOSS_SPREAD = 0.5


@dataclass(frozen=True)
class Score:
    task: str
    name: str
    """Of the figure: `accuracy`, `F1`, `token F1`, `R2` or `loss`."""
    value: float
    constant: float | None
    """The same figure for a model that ignores its input: one class for all, no tag, the mean, or token frequencies."""
    rows: int
    gain: float | None = None
    """0 for any model that ignores its input, and 1 for a perfect one. For classes it is informedness, which for two
    classes is the true positive rate less the false positive rate. None if the targets are all the same."""
    error: float = 0.0
    """The gain's standard error, for a model at chance."""
    noise: float = 0.0
    """The same for a model as good as this one."""
    ranking: float = 0.0
    """By how many standard errors the probabilities or values correlate with the targets."""
    majority: float = 0.0
    """The share of the most common target."""
    uniformity: float = 0.0
    """The share of the most common prediction. It is 1 for values that hardly vary."""
    answer: int | None = None
    """That prediction, if it is a class."""

    @property
    def is_loss_above_baseline(self) -> bool:
        return self.name == "loss" and self.value > (self.constant or inf)


def score_of(counts: Counts) -> Score | None:
    """None if nothing was counted, or if the sums are not finite."""
    if isinstance(counts, TokenCounts):
        return _tokens(counts) if counts.tokens > 0 and isfinite(counts.loss) else None
    if min(counts.items, counts.rows) <= 0 or not counts.targets:
        return None
    if isinstance(counts, ValueCounts):
        return _values(counts) if all(isfinite(each) for sums in counts.sums for each in sums) else None
    return _classes(counts)


def f1(correct: float, targets: float, predicted: float) -> float:
    return 2 * correct / (targets + predicted) if targets + predicted else 0.0


def f1_without_majority(counts: ClassCounts) -> float:
    """The micro average over all classes but the most common one, which for a tagger is "no entity"."""
    common = counts.targets.index(max(counts.targets))
    return f1(*(sum(each) - each[common] for each in (counts.correct, counts.targets, counts.predicted)))


def _classes(counts: ClassCounts) -> Score:
    items, rows, multiple = counts.items, counts.rows, counts.task == "multi-label"
    shares = [(t / items, p / items) for t, p in zip(counts.targets, counts.predicted, strict=True)]
    hits, chance = sum(counts.correct) / items, sum(t * p for t, p in shares)
    spread = sum(t * (1 - t) for t, _ in shares)
    if multiple:
        rare = items * sum(min(t, 1 - t) for t, _ in shares)
        majority, uniformity = 1 - rare / items / len(shares), min(max(p, 1 - p) for _, p in shares)
        at_chance = sum(t * (1 - t) * p * (1 - p) for t, p in shares)
        as_it_is = sum(t + p for t, p in shares) - 2 * hits
    else:
        majority, uniformity = map(max, zip(*shares, strict=True))
        rare = items * (1 - majority)
        at_chance = chance + chance**2 - sum(t * p * (t + p) for t, p in shares)
        as_it_is = hits * (1 - hits)
    answer = None if multiple else counts.predicted.index(max(counts.predicted))
    figure = counts.task, *_figure(counts), rows
    if rare <= 0 or spread <= 0:
        return Score(*figure, majority=1.0, uniformity=uniformity, answer=answer)
    repeats = max(rare / (_ITEMS_PER_ROW * rows), 1 if items == rows else 2)

    def error(variance: float) -> float:
        return max(sqrt(max(variance, 0) * repeats / items) / spread, _SMALLEST_ERROR * repeats / rare)

    errors = error(at_chance), error(min(at_chance, as_it_is))
    ranking = _ranking(counts, spread) / sqrt(repeats)
    return Score(*figure, (hits - chance) / spread, *errors, ranking, majority, uniformity, answer)


def _figure(counts: ClassCounts) -> tuple[str, float, float]:
    if counts.task == "tagging":
        return "token F1", f1_without_majority(counts), 0.0
    if counts.task == "multi-label":
        total, found = sum(counts.targets), accumulate(sorted(counts.targets, reverse=True))
        best = max(f1(correct, total, size * counts.items) for size, correct in enumerate(found, 1))
        return "F1", f1(sum(counts.correct), total, sum(counts.predicted)), best
    return "accuracy", sum(counts.correct) / counts.items, max(counts.targets) / counts.items


def _ranking(counts: ClassCounts, spread: float) -> float:
    if not counts.probabilities:
        return 0.0
    items, covariance, at_chance = counts.items, 0.0, 0.0
    sums = counts.targets, counts.probabilities, counts.squared_probabilities, counts.target_probabilities
    for target, total, squares, on_target in zip(*sums, strict=True):
        share, mean = target / items, total / items
        covariance += on_target / items - share * mean
        at_chance += share * (1 - share) * max(squares / items - mean * mean, 0)
    classes = max(sum(target > 0 for target in counts.targets), 2)
    if counts.task != "multi-label":  # Probabilities that sum to 1 are not independent.
        at_chance *= classes / (classes - 1)
    moves = covariance / spread >= _MIN_SLOPE * spread / classes
    return covariance / sqrt(at_chance / items) if moves and at_chance > 0 else 0.0


def _values(counts: ValueCounts) -> Score:
    variance = spread = covariance = offset = size = own_size = 0.0
    for sums in zip(*counts.sums, strict=True):
        target, target_square, prediction, prediction_square, product = (each / counts.items for each in sums)
        variance += target_square - target * target
        spread += max(prediction_square - prediction * prediction, 0)
        covariance += product - target * prediction
        offset += (prediction - target) * (prediction - target)
        size, own_size = size + target_square, own_size + prediction_square
    if variance <= _ROUNDING * size:
        return Score("regression", "R2", 0.0, 0.0, counts.rows, majority=1.0)
    r2, rows = (2 * covariance - spread - offset) / variance, min(counts.items, _ITEMS_PER_ROW * counts.rows)
    error = max(2 * sqrt((spread + offset) / variance / rows), _SMALLEST_ERROR / rows)
    noise = max(2 * abs(1 - r2) / sqrt(rows), _SMALLEST_ERROR / rows)
    moves = spread > _CONSTANT * own_size
    ranking = covariance / sqrt(variance) / sqrt(spread) * sqrt(rows - 1) if moves else 0.0
    if moves and counts.orderings:
        ordered = fmean(counts.orderings) / sqrt(_ORDERING_VARIANCE * counts.items)
        ranking = max(ranking, ordered) if ordered >= _CLEAR_ORDERING else ranking
    uniformity = float(spread < _ALIKE * variance)
    return Score("regression", "R2", r2, 0.0, counts.rows, r2, error, noise, ranking, uniformity=uniformity)


def _tokens(counts: TokenCounts) -> Score:
    loss = counts.loss / counts.tokens
    figure = counts.task, "loss", loss, counts.entropy, counts.rows
    if not counts.entropy:
        return Score(*figure)
    highest = counts.entropy + _ENTROPY_BIAS * counts.distinct / max(counts.sample, counts.distinct, 1)
    error = _TOKEN_LOSS_SPREAD / sqrt(counts.tokens)
    return Score(*figure, 1 - loss / highest, error, error)
