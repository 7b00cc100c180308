"""Which rows go into a batch together: as the loader's sampler decides.

A *plain* sampler yields each row once, in order or shuffled, so any rows may meet in a batch. Only then does a check
of part of the data form the batches itself.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from accelerate.data_loader import SeedableRandomSampler
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from trainguard.isolation.dry_run import user_code

_END = object()


class Sampling:
    def __init__(self, loader: DataLoader, total: int, max_rows: int | None, *, most: int) -> None:
        """A sampler may be endless, so no more than `most` rows are drawn."""
        self._sampler: Any = loader.batch_sampler
        self._max_rows, self._count, self._most = max_rows, min(total, max_rows or total), max_rows or most
        self.is_plain = type(self._sampler) is BatchSampler and _yields_each_once(self._sampler.sampler, total)
        self.was_cut = self.is_plain and self._count < total
        """Whether the sampler has more than was drawn."""

    def all(self) -> Iterator[tuple[Any, int]]:
        """Each batch's indices, and how many new rows it has."""
        if not self.is_plain:
            return ((batch, len(flat(batch))) for batch in self._drawn())
        rows = list(self._sampler.sampler if self._max_rows is None else range(self._count))
        return self._in_batches(rows, full=self._sampler.drop_last)

    def some(self, wanted: int, odd: list[int]) -> tuple[list[Any], list[Any]]:
        """Representative batches with about `wanted` rows in all, and batches that hold the outlier rows in `odd`."""
        if self.is_plain:
            sample = np.random.default_rng(0).choice(self._count, wanted, replace=False).tolist()
            first, second = ([batch for batch, _ in self._in_batches(rows, full=True)] for rows in (sample, odd))
            return first, second
        typical, others, missing = [], [], set(odd)
        for batch in self._drawn():
            rows = flat(batch)
            if wanted > 0:
                typical.append(batch)
            elif not missing.isdisjoint(rows):
                others.append(batch)
            wanted -= len(rows)
            missing.difference_update(rows)
        return typical, others

    def _in_batches(self, rows: list[int], *, full: bool) -> Iterator[tuple[list[int], int]]:
        """With `full` the last is filled up, since the model may never get a short batch, but will get those rows."""
        size = self._sampler.batch_size
        for start in range(0, len(rows), size):
            batch = rows[start : start + size]
            spare = [row for row in range(min(self._count, 2 * size)) if row not in batch] if len(batch) < size else []
            yield (batch + spare)[:size] if full else batch, len(batch)

    def _drawn(self) -> Iterator[Any]:
        with user_code():
            batches, count = iter(self._sampler), 0
        while True:
            with user_code():
                batch = next(batches, _END)
            if batch is _END:
                return
            if count >= self._most:
                self.was_cut = True
                return
            batch = list(batch) if isinstance(batch, Iterator) else batch
            count += len(flat(batch))
            yield batch


def flat(indices: Any) -> Sequence[Any]:
    """A sampler that packs rows yields lists of lists."""
    indices = indices.tolist() if hasattr(indices, "tolist") else indices
    return [row for part in indices for row in flat(part)] if isinstance(indices, list | tuple | range) else [indices]


def _yields_each_once(sampler: Any, total: int) -> bool:
    is_stock = type(sampler) in (SequentialSampler, RandomSampler, SeedableRandomSampler)
    return is_stock and not getattr(sampler, "replacement", False) and len(sampler) == total
