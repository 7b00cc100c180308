"""Compares the chosen and the rejected side of preference pairs, as the model receives them."""

from typing import Any

import numpy as np

from trainguard.checks.labels.facts import Pairs
from trainguard.checks.monitor import DONE, Monitor
from trainguard.compat.transformers_.trainer import expected_columns
from trainguard.core.facts.batch import Batch

_SHOWN_TOKENS = 8


class PreferenceMonitor(Monitor):
    facts = (Pairs,)

    def prepare(self) -> None:
        names = " ".join(expected_columns(self.trainer)) if self.trainer is not None else ""
        # A trainer that reads both sides from one row concatenates them: all chosen rows, then all rejected rows.
        self._stacked = "chosen" in names and "rejected" in names
        self._stacked |= not names and self.trainer is not None and "ref_model" in vars(self.trainer)

    def sample(self, batch: Batch) -> Any:
        if (sides := self._sides(batch)) is None:
            self.reporter.not_applicable("the batches have no text preference pairs", Pairs)
            return None if self._stacked or any("chosen" in key for key in batch.columns) else DONE
        equal = np.array([np.array_equal(*pair) for pair in zip(*sides, strict=True)])
        if not equal.any():
            self.emit(Pairs(equal, ()))
            return None
        rows = tuple(np.array(batch.rows)[equal].tolist()) if len(batch.rows) == len(equal) else ()
        first = sides[0][int(equal.argmax())]
        self.emit(Pairs(equal, rows, tuple(first[-_SHOWN_TOKENS:].tolist()), len(first)))
        return None

    def _sides(self, batch: Batch) -> tuple[list[np.ndarray], list[np.ndarray]] | None:
        # Pairs may have the same text and different images.
        if any(value.ndim > 2 and ("chosen" in key or "rejected" in key) for key, value in batch.values.items()):
            return None
        for key in batch.columns:
            if "chosen" in key and "input_ids" in key:
                chosen, rejected = _tokens(batch, key), _tokens(batch, key.replace("chosen", "rejected"))
                return (chosen, rejected) if chosen and len(chosen) == len(rejected) else None
        both = _tokens(batch, "input_ids") if self._stacked else []
        half = len(both) // 2
        if half and len(both) == 2 * (len(batch.rows) or half):
            return both[:half], both[half:]
        return None


def _tokens(batch: Batch, key: str) -> list[np.ndarray]:
    """Each row without its padding."""
    if (column := batch.columns.get(key)) is None or len(column.shape) != 2 or column.high is None:
        return []
    mask_key = key.replace("input_ids", "attention_mask")
    if (mask := batch.columns.get(mask_key)) is None or mask.shape != column.shape:
        return list(batch.array(key))
    return [row[real] for row, real in zip(batch.array(key), batch.mask(mask_key), strict=True)]
