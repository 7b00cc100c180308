"""Pairs a batch's predictions with its targets, on the host, and tests whether the loss trains them on those."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trainguard.checks.results.readers.readings import Form, Reading
from trainguard.core.facts.batch import IGNORE

MASK = "attention_mask"
# Smoothed labels are this close to 0 or 1.
_SMOOTHING = 0.2
# Half precision cannot tell a prediction from a target that is this close to it.
_ROUNDING = 0.02
_PARALLEL, _MIN_PARALLEL_ITEMS = 0.999, 4


class Evidence(NamedTuple):
    """For each item of a pass."""

    groups: np.ndarray
    """Its class, where there are classes."""
    toward: np.ndarray
    """Whether the gradient moves the prediction toward the target."""
    right: np.ndarray
    """Whether the prediction is right already, so that a smoothed or a hinge loss need not move it."""
    silent: np.ndarray
    """Whether it has no gradient."""


@dataclass
class Items:
    """The rows, tokens or positions that have a target."""

    form: Form
    rows: int
    scores: np.ndarray
    """One row for each item. For flags, above 0 means yes."""
    targets: np.ndarray
    """A class for each item, or for flags and values a row."""
    kept: np.ndarray
    """Which of all the outputs' rows these are."""

    def evidence(self, gradients: Sequence[np.ndarray]) -> Evidence:
        gradient = _stacked(gradients, self.scores.shape[1])[self.kept]
        scores, targets = self.scores, self.targets
        if self.form == "values":
            close = np.abs(scores - targets) <= _ROUNDING * np.abs(targets)
            # Shapes that broadcast in the loss train each prediction on the mean of these targets.
            toward = (gradient * (scores - targets) > 0) | _are_parallel(gradient, scores - targets.mean(0))
            parts = np.zeros(targets.shape, int), toward, close, gradient == 0
        elif self.form == "flags":
            toward = np.where(targets, gradient < 0, gradient > 0)
            parts = targets.astype(int), toward, (scores > 0) == targets, gradient == 0
        else:
            size, right = np.abs(gradient).sum(1), scores.argmax(1) == targets
            toward = (gradient.argmin(1) == targets) & (size > 0)
            if self.form == "shares":  # Unlike that of flags, the gradient of a softmax sums to zero.
                toward &= np.abs(gradient.sum(1)) <= _ROUNDING * size
            parts = targets, toward, right, size == 0
        return Evidence(*(part.ravel() for part in parts))

    def plain_loss(self) -> float:
        """The mean cross-entropy or squared error."""
        scores, targets = self.scores, self.targets
        if self.form == "values":
            return float(np.square(scores - targets).mean())
        if self.form == "flags":
            return float(np.logaddexp(0, np.where(targets, -scores, scores)).mean())
        return float((np.logaddexp.reduce(scores, axis=1) - scores[np.arange(len(targets)), targets]).mean())


def pair(reading: Reading, outputs: Sequence[np.ndarray], columns: Mapping[str, np.ndarray], rows: int) -> Items | None:
    """None if the column cannot hold such targets, or no item has one, or the outputs are not numbers."""
    form, first = reading.form, columns[reading.columns[0]][:rows]
    targets = np.concatenate([columns[key][:rows] for key in reading.columns]) if form == "spans" else first
    if form in ("classes", "spans"):
        width, targets = outputs[0].shape[-1], targets.reshape(-1).astype(np.int64, copy=False)
        kept = (targets >= 0) & (targets < width)
    else:
        width = 1 if reading.per_token else first.size // rows
        targets = targets.reshape(-1, width).astype(np.float64)
        kept = (np.isfinite(targets) & (targets != IGNORE if form == "values" else targets >= 0)).all(1)
    if reading.per_token and MASK in columns and columns[MASK][:rows].shape == first.shape:
        kept &= columns[MASK][:rows].reshape(-1) > 0
    scores, targets = _stacked(outputs, width)[kept], targets[kept]
    if not len(targets) or not np.isfinite(scores.max()):
        return None
    if form == "shares":
        if np.abs(targets.sum(1) - 1).max() > _ROUNDING:
            return None
        targets = targets.argmax(1)
    elif form == "flags":
        if targets.max() > 1 or np.minimum(targets, 1 - targets).max() > _SMOOTHING:
            return None
        targets = targets > 0.5
        if reading.probabilities:
            scores = np.log(scores + 1e-9) - np.log(1 - scores + 1e-9)
    return Items(form, rows if reading.per_token else min(rows, len(targets)), scores, targets, kept)


def _are_parallel(first: np.ndarray, second: np.ndarray) -> bool:
    lengths = np.linalg.norm(first.astype(np.float64)) * np.linalg.norm(second)
    return len(first) >= _MIN_PARALLEL_ITEMS and bool((first * second).sum() > _PARALLEL * lengths)


def _stacked(arrays: Sequence[np.ndarray], width: int) -> np.ndarray:
    return (arrays[0] if len(arrays) == 1 else np.concatenate(arrays)).reshape(-1, width)
