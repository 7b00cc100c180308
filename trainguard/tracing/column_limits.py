"""The index limits that each column was seen to have in traced passes, whatever the column is called.

On an accelerator a bad index makes the device unusable, so a later batch that exceeds such a limit is traced too.

An index can still reach its kernel in an untraced pass: if it is computed (`labels - 1`, or through NumPy), if its
limit is the batch's length, if only a later pass takes that branch, or if its column had the same value in a healthy
pass. Columns whose names end in `mask` are not followed. Nor is an index inside a custom kernel, or in the loss of a
loop without a `LoopGuard` that does not call the model with the tensors of a prepared loader.
"""

from collections import Counter
from collections.abc import Collection
from math import inf
from typing import NamedTuple

import numpy as np

from trainguard.core.facts.batch import IGNORE, Batch

MAX_TRACES_PER_COLUMN = 16
"""A column that exceeded its limits in this many successful passes is not really limited by them."""


class Limit(NamedTuple):
    key: str
    lowest: int
    size: int
    ignored: int | None


class ColumnLimits:
    def __init__(self) -> None:
        self._harmless: dict[Limit, set[int]] = {}
        """For each limit, the values beyond it that the column held in a successful pass."""
        self._traces: Counter[str] = Counter()

    def are_exceeded(self, batch: Batch) -> bool:
        return any(self._beyond(limit, batch) for limit in self._harmless)

    def size(self, key: str) -> float:
        return min((limit.size for limit in self._harmless if limit.key == key), default=inf)

    def rejecting_ignore_index(self, batch: Batch) -> list[str]:
        """The label columns for which `IGNORE` is out of range. `Column.low` does not include that value."""
        return [
            limit.key
            for limit, harmless in self._harmless.items()
            if limit.key in batch.columns and batch.columns[limit.key].role == "labels"
            if limit.lowest > IGNORE and limit.ignored != IGNORE and IGNORE not in harmless
        ]

    def learn(self, batch: Batch, met: Collection[Limit]) -> None:
        """A pass of the batch has used its columns as indices with these limits, and found no bad index."""
        self._traces.update({limit.key for limit in self._harmless if self._beyond(limit, batch)})
        for limit in met:
            self._harmless.setdefault(limit, set()).update(self._beyond(limit, batch))
        self._harmless = {k: v for k, v in self._harmless.items() if self._traces[k.key] < MAX_TRACES_PER_COLUMN}

    def _beyond(self, limit: Limit, batch: Batch) -> set[int]:
        column = batch.columns.get(limit.key)
        if column is None or column.high is None:
            return set()
        values = batch.array(limit.key).astype(np.int64, copy=False)
        outside = values[(values < limit.lowest) | (values >= limit.size)]
        return set(np.unique(outside).tolist()) - self._harmless.get(limit, set()) - {limit.ignored}
