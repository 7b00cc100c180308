"""Counts of a model's predictions against their targets. They add up over batches and ranks with `+`."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Literal

ClassTask = Literal["classification", "multi-label", "tagging", "spans"]
_PER_CLASS = ("targets", "predicted", "correct", "probabilities", "squared_probabilities", "target_probabilities")


@dataclass(frozen=True)
class ClassCounts:
    """Each tuple has one entry for each class.

    In `multi-label`, a class is predicted if its probability is above 0.5. In `spans`, the classes are the positions,
    and the start and the end are an item each.
    """

    task: ClassTask
    rows: int
    items: int
    """Rows, or in `tagging` the tokens that have a target, or in `spans` twice the rows."""
    targets: tuple[int, ...]
    predicted: tuple[int, ...]
    correct: tuple[int, ...]
    confusion: tuple[tuple[int, ...], ...] = ()
    """By target, then by prediction. Empty if there are too many classes, and in `multi-label` and `spans`."""
    probabilities: tuple[float, ...] = ()
    """The class's predicted probability, summed over all items. This and the next two show how well the model ranks
    a class that it never predicts. All three may be empty."""
    squared_probabilities: tuple[float, ...] = ()
    target_probabilities: tuple[float, ...] = ()
    """Summed over the items whose target is the class."""

    def __post_init__(self) -> None:
        size = len(self.targets)
        sums = {len(self.probabilities), len(self.squared_probabilities), len(self.target_probabilities)}
        sizes = {len(self.predicted), len(self.correct), len(self.confusion) or size, *map(len, self.confusion)}
        if sizes != {size} or sums not in ({0}, {size}):
            raise ValueError("the counts differ in their number of classes")

    @classmethod
    def of(cls, task: ClassTask, rows: int, confusion: Sequence[Sequence[int]], **sums: Any) -> "ClassCounts":
        """From a square confusion matrix."""
        matrix = tuple(tuple(map(int, row)) for row in confusion)
        targets, predicted = tuple(map(sum, matrix)), tuple(map(sum, zip(*matrix, strict=True)))
        correct = tuple(row[index] for index, row in enumerate(matrix))
        return cls(task, rows, sum(targets), targets, predicted, correct, matrix, **sums)

    def __add__(self, other: "ClassCounts") -> "ClassCounts":
        def both(name: str) -> tuple[Any, ...]:
            first, second = getattr(self, name), getattr(other, name)
            return _added(first, second) if first and second else ()

        square = len(self.confusion) == len(other.confusion)
        confusion = tuple(map(_added, self.confusion, other.confusion)) if square else ()
        sums = {name: both(name) for name in _PER_CLASS}
        return ClassCounts(self.task, self.rows + other.rows, self.items + other.items, confusion=confusion, **sums)


@dataclass(frozen=True)
class ValueCounts:
    """Sums for a regression. Each tuple has one entry for each output.

    Variances are taken from them, so sum in float64, or subtract one fixed number from targets and predictions.
    """

    rows: int
    items: int
    """How many values each sum covers."""
    targets: tuple[float, ...]
    squared_targets: tuple[float, ...]
    predictions: tuple[float, ...]
    squared_predictions: tuple[float, ...]
    products: tuple[float, ...]
    orderings: tuple[float, ...] = ()
    """Pairs of neighbouring values that are predicted in the right order, less those in the wrong one. Unlike the
    products, a few extreme targets cannot outweigh it. It may be empty."""

    def __post_init__(self) -> None:
        if len(set(map(len, self.sums))) > 1:
            raise ValueError("the sums differ in their number of outputs")

    @property
    def task(self) -> str:
        return "regression"

    @property
    def sums(self) -> tuple[tuple[float, ...], ...]:
        return self.targets, self.squared_targets, self.predictions, self.squared_predictions, self.products

    def __add__(self, other: "ValueCounts") -> "ValueCounts":
        sums = map(_added, (*self.sums, self.orderings), (*other.sums, other.orderings))
        return ValueCounts(self.rows + other.rows, self.items + other.items, *sums)


@dataclass(frozen=True)
class TokenCounts:
    """A language model's cross-entropy, in nats."""

    rows: int
    tokens: int
    """That have a target."""
    loss: float
    """Summed over the tokens."""
    entropy: float | None = None
    """Of the target tokens' frequencies: the mean loss of a model that knows nothing else."""
    sample: int = 0
    """From how many tokens the frequencies were taken. It may be more than `tokens`, and more is better."""
    distinct: int = 0
    """How many different ones were among them."""
    correct: int | None = None
    """The tokens that were the most likely one, where the logits are known."""

    @property
    def task(self) -> str:
        return "language modeling"

    def __add__(self, other: "TokenCounts") -> "TokenCounts":
        """Entropies do not add up, so that of the larger sample is kept."""
        larger = max(other, self, key=lambda counts: counts.sample)
        correct = None if self.correct is None or other.correct is None else self.correct + other.correct
        sums = self.rows + other.rows, self.tokens + other.tokens, self.loss + other.loss
        return TokenCounts(*sums, larger.entropy, larger.sample, larger.distinct, correct)


Counts = ClassCounts | ValueCounts | TokenCounts


def _added(first: Sequence[Any], second: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(a + b for a, b in zip_longest(first, second, fillvalue=0))
