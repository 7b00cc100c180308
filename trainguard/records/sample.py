"""Keeps a few rows of the batches that pass, spread over all of them. It draws no random number."""

from trainguard.core.facts.batch import Batch
from trainguard.core.facts.setup import ModelFacts
from trainguard.records.examples import BatchRows
from trainguard.records.sections import Example

MAX_BYTES = 32 << 20
"""Of host memory."""
_GOLDEN_RATIO = (5**0.5 - 1) / 2
"""The rows with the smallest multiples modulo 1 are evenly spread, and not in step with classes that take turns."""


class RowSample:
    def __init__(self, size: int) -> None:
        self._size, self._threshold = size, 1.0
        self._kept: dict[float, tuple[int, Example, int]] = {}
        """By priority: the position among the rows that passed, the row and its bytes."""
        self.seen = 0
        self.why_none = ""

    def add(self, batch: Batch, facts: ModelFacts) -> None:
        rows, first = BatchRows(batch, facts), self.seen
        self.seen, self.why_none = first + len(rows), rows.why_none or self.why_none
        for priority, number in sorted(((first + each + 1) * _GOLDEN_RATIO % 1, each) for each in range(len(rows))):
            if priority >= self._threshold:
                break
            if (row := rows.row(number)) is None or all(row != known.row for _, known, _ in self._kept.values()):
                self._keep(priority, first + number, rows.example(number))

    @property
    def numbered(self) -> list[tuple[int, Example]]:
        """Each with its index in the dataset, or else with its position among the rows that passed."""
        kept = sorted(self._kept.values(), key=lambda each: each[0])
        are_known = all(example.row is not None for _, example, _ in kept)
        return [((example.row or 0) if are_known else position, example) for position, example, _ in kept]

    def examples(self, count: int | None = None) -> list[Example]:
        """In the order in which they passed."""
        chosen = [self._kept[priority] for priority in sorted(self._kept)[:count]]
        return [example for _, example, _ in sorted(chosen, key=lambda each: each[0])]

    def _keep(self, priority: float, position: int, example: Example) -> None:
        size = sum(values.nbytes for part in (example.columns, example.rejected or {}) for values in part.values())
        self._kept[priority] = position, example, size
        while len(self._kept) > self._size or sum(each[2] for each in self._kept.values()) > MAX_BYTES:
            del self._kept[(last := max(self._kept))]
            self._threshold = last
        if not self._kept:
            self.why_none = "the rows are too large to keep"
