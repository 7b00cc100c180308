"""Measures how much the inputs of the first rows vary. Images and audio are subsampled."""

from collections import defaultdict
from math import inf
from typing import Any

import numpy as np
import torch

from trainguard.checks.labels.facts import InputSignal
from trainguard.checks.monitor import DONE, Monitor
from trainguard.compat.torch_.tensors import has_values
from trainguard.core.facts.batch import Batch

MIN_ROWS, MAX_BATCHES, VALUES_PER_CHANNEL = 16, 16, 1024
MEDIA_COLUMNS = ("pixel_values", "pixel_values_videos", "input_features", "input_values")


class InputSignalMonitor(Monitor):
    facts = (InputSignal,)

    def prepare(self) -> None:
        self._samples: dict[str, list[np.ndarray]] = defaultdict(list)
        self._labels: set[bytes] = set()
        self._rows: tuple[int, ...] = ()

    def batch(self, inputs: Any, batch: Batch) -> Any:
        keys = [key for key in MEDIA_COLUMNS if key in batch.columns] or list({"input_ids"} & batch.columns.keys())
        for key in keys:
            if (values := batch.values[key]).ndim > 1 and values.numel() and has_values(values):
                self._samples[key].extend(_samples(values[:MIN_ROWS].detach()))
        if (labels := batch.columns.get("labels")) is not None and labels.high is not None and labels.shape:
            self._labels.update(row[row >= 0].tobytes() for row in batch.array("labels").reshape(labels.shape[0], -1))
        self._rows += batch.rows
        if batch.number < MAX_BATCHES and all(len(rows) < MIN_ROWS for rows in self._samples.values()):
            return None
        for key, rows in self._samples.items():
            if len(rows) >= MIN_ROWS:
                self.emit(self._measure(key, rows))
        self._samples.clear()
        return DONE

    def _measure(self, key: str, rows: list[np.ndarray]) -> InputSignal:
        everything = np.concatenate(rows, axis=None)
        finite = everything[np.isfinite(everything)]
        # Each colour channel has a different mean, so each is measured separately.
        channels = np.concatenate(rows, 1) if len({len(row) for row in rows}) == 1 else everything[None]
        return InputSignal(
            key=key,
            count=len(rows),
            rows=self._rows,
            low=float(finite.min()) if len(finite) else 0.0,
            high=float(finite.max()) if len(finite) else 0.0,
            spread=float(np.ptp(channels, axis=1).max()) if len(finite) == len(everything) else inf,
            identical=all(np.array_equal(row, rows[0]) for row in rows),
            labels_differ=len(self._labels) > 1,
            nonfinite=len(finite) < len(everything) and not self.live,
        )


def _samples(values: torch.Tensor) -> np.ndarray:
    """Of shape (rows, channels, values). Token ids are not subsampled, as rows may differ in a single token."""
    flat = values.reshape(len(values), values.shape[1] if values.ndim == 4 and values.shape[1] <= 4 else 1, -1)
    step = 1 if values.ndim == 2 and not values.is_floating_point() else flat.shape[2] // VALUES_PER_CHANNEL + 1 | 1
    return np.from_dlpack(flat[..., ::step].to("cpu", torch.float32, copy=True))
