"""Finds the batch of a split that takes the most memory."""

import heapq
from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np
from torch import Tensor

from trainguard.checks.batch.readers.failing_rows import Build
from trainguard.core.facts.batch import Batch
from trainguard.isolation.dry_run import user_code


class WorstBatch:
    """With `build`, any rows may meet in a batch, so the worst has the longest. Otherwise it is the largest seen."""

    def __init__(self, build: Build | None = None, size: int = 0) -> None:
        self._build, self._size = build, size
        self._longest: list[tuple[int, int]] = []
        """The length and the index of each row."""
        self._shortest: tuple[int, int] | None = None
        self._is_padded = False
        self._largest: tuple[int, Any, Batch] | None = None

    def __bool__(self) -> bool:
        return self._largest is not None

    def add(self, inputs: Any, batch: Batch) -> None:
        size = sum(prod(column.shape) for column in batch.columns.values())
        if size > (self._largest[0] if self._largest else 0):
            self._largest = size, inputs, batch
        if self._build is not None and (lengths := _lengths(batch)):
            rows = list(zip(lengths, batch.rows, strict=True))
            self._longest = heapq.nlargest(self._size, {*self._longest, *rows})
            self._shortest = min(self._shortest or rows[0], *rows)
            self._is_padded = not batch.offsets

    def of(self, size: int) -> Any:
        """The worst batch of `size` rows. Padding needs a mask, so a padded batch gets the shortest row too."""
        assert self._largest is not None
        _, inputs, batch = self._largest
        if self._build is not None and self._shortest is not None:
            rows = [row for _, row in self._longest[:size]]
            if self._is_padded and len(rows) > 1:
                rows[-1] = self._shortest[1]
            with user_code():
                return self._build(rows)
        if self._build is not None and size < len(batch.rows):
            with user_code():
                return self._build(list(batch.rows[:size]))
        if size >= self._size or not isinstance(inputs, Mapping):
            return inputs
        return {
            key: value[: len(value) * size // self._size]
            if isinstance(value, Tensor) and value.ndim and len(value) >= self._size
            else value
            for key, value in inputs.items()
        }


def _lengths(batch: Batch) -> list[int]:
    """The length of each dataset row. A pair counts as its longer side."""
    ids, count = batch.columns.get("input_ids"), len(batch.rows)
    if ids is None or len(ids.shape) != 2 or not count or any(len(each.shape) > 2 for each in batch.columns.values()):
        return []
    if len(batch.offsets) == count:
        return list(np.diff([*batch.offsets, ids.shape[1]]).tolist())
    mask = batch.columns.get("attention_mask")
    if mask is None or mask.shape != ids.shape or ids.shape[0] % count:
        return []
    return list(np.count_nonzero(batch.mask("attention_mask"), axis=1).reshape(-1, count).max(0).tolist())
