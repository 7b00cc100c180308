"""Observes the two sides of preference pairs, as the model gets them."""

from typing import Any

import numpy as np

from trainguard.compat.transformers_.columns import expected_columns
from trainguard.facts.batch import Batch
from trainguard.facts.labels import Pairs
from trainguard.monitors.base import Monitor

# A share is known well enough from the opening batches and a sample of the rest.
OPENING_BATCHES = 64
SAMPLED_EVERY = 16
_SHOWN_TOKENS = 8


class Preferences(Monitor):
    facts = (Pairs,)

    def setup(self) -> None:
        names = " ".join(expected_columns(self.run.trainer)) if self.run.trainer is not None else ""
        # A trainer that reads both sides from a row gets the chosen ones stacked on the rejected ones.
        self._stacked = "chosen" in names and "rejected" in names
        self._seen = 0

    def batch(self, inputs: Any, batch: Batch) -> None:
        self._seen += 1
        if self.guard.live and self._seen > OPENING_BATCHES and self._seen % SAMPLED_EVERY:
            return
        if (sides := self._sides(batch)) is None:
            return
        equal = np.array([np.array_equal(*pair) for pair in zip(*sides, strict=True)])
        if not equal.any():
            self.guard.feed(Pairs(equal, ()))
            return
        rows = tuple(np.array(batch.rows)[equal].tolist()) if len(batch.rows) == len(equal) else ()
        first = sides[0][int(equal.argmax())]
        self.guard.feed(Pairs(equal, rows, tuple(first[-_SHOWN_TOKENS:].tolist()), len(first)))

    def _sides(self, batch: Batch) -> tuple[list[np.ndarray], list[np.ndarray]] | None:
        # Pairs may have the same words and differ in an image.
        if any(
            len(column.shape) > 2 and ("chosen" in key or "rejected" in key) for key, column in batch.columns.items()
        ):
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
    visible = (batch.values[mask_key] != 0).cpu().numpy()
    return [row[real] for row, real in zip(batch.array(key), visible, strict=True)]
