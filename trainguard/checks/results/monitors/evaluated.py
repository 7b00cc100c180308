"""Counts one evaluation, and tells its set from the others."""

from collections import deque
from collections.abc import Mapping
from math import isfinite
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from trainguard.checks.results.monitors.pooling import Share
from trainguard.checks.results.readers.inputs import Inputs, sum_of_inputs
from trainguard.checks.results.readers.items import MASK
from trainguard.checks.results.readers.matching import Matcher
from trainguard.checks.results.readers.sums import Sums
from trainguard.checks.results.readers.tokens import Frequencies
from trainguard.checks.results.readers.watched_pass import WatchedPass
from trainguard.compat.torch_.host_copy import HostCopy
from trainguard.compat.torch_.tensors import is_plain
from trainguard.core.facts.batch import Batch
from trainguard.core.results.counts import Counts, TokenCounts
from trainguard.core.results.log import MAX_LOSSES, MAX_SPLITS

_UNREAD_PASSES = 8
"""A pass is read after so many more, by when its copies have long arrived."""
_NOT_METRICS = ("runtime", "per_second", "preparation_time", "compilation_time", "num_tokens")


class EvaluationCounts:
    def __init__(self, matcher: Matcher, step: int, *, is_masked: bool) -> None:
        self._matcher, self.step, self._is_masked = matcher, step, is_masked
        self.inputs: Inputs = ""
        self.batches = 0
        self._unread: deque[WatchedPass] = deque()
        self._sums: Sums | None = None
        self._frequencies = Frequencies()
        self._rows = self._length = self._content = self._tokens = self._missed = 0
        self._step_losses: list[HostCopy] = []
        self._model_losses: list[float] = []
        self._loss_total, self._loss_count = 0.0, 0

    def note_batch(self, batch: Batch, rows: int) -> None:
        self.batches, self._rows = self.batches + 1, self._rows + rows
        if (mask := batch.columns.get(MASK)) and mask.integer and len(mask.shape) == 2:
            self._length += int(np.count_nonzero(batch.array(MASK)[:rows]))
        self._content += sum_of_inputs(batch, rows)

    def add_targets(self, tokens: np.ndarray) -> None:
        """Of a language model whose evaluation loss is a cross-entropy per token."""
        self._tokens += len(tokens)
        self._frequencies.add(tokens)

    def add_pass(self, watched: WatchedPass) -> None:
        if self._unread and not self._unread[-1].readings:  # It still holds its batch.
            self._unread.pop()
            self._missed += 1
        self._unread.append(watched)
        if len(self._unread) > _UNREAD_PASSES:
            self._read(self._unread.popleft())

    def add_loss(self, loss: Any) -> None:
        if len(self._step_losses) < MAX_LOSSES and isinstance(loss, Tensor) and is_plain(loss) and not loss.ndim:
            self._step_losses.append(HostCopy(loss.detach()))

    def finish(self, loss: float | None) -> Share:
        """`loss` is the one that a Trainer has reported."""
        while self._unread:
            self._read(self._unread.popleft())
        # A loop that takes several batches before it calls the model has its outputs paired with the wrong ones.
        counts: Counts | None = self._sums.counts() if self._sums and 3 * self._missed < self.batches else None
        if counts is None and self._tokens and loss is not None:
            counts = TokenCounts(self._rows, self._tokens, loss * self._tokens)
        if loss is None and self._loss_count:
            loss = self._loss_total / self._loss_count
        losses = [float(copy.get()) for copy in self._step_losses] or self._model_losses
        # A masked language model's inputs are drawn anew each time.
        fingerprint = self._rows, self._length, 0 if self._is_masked else self._content
        return Share(counts and self._frequencies.beside(counts), loss, tuple(losses), self.inputs, fingerprint)

    def _read(self, watched: WatchedPass) -> None:
        with np.errstate(all="ignore"):
            counted, loss = self._matcher.count_evaluation(watched), watched.loss
        if counted is not None:
            self._sums = counted.sums if self._sums is None else self._sums + counted.sums
            if counted.tokens is not None:
                self._frequencies.add(counted.tokens)
        if loss is not None and isfinite(loss):
            self._loss_total, self._loss_count = self._loss_total + loss, self._loss_count + 1
            self._model_losses += [loss] if len(self._model_losses) < MAX_LOSSES else []


class EvaluationSets:
    """A loop does not name its sets, and `trainer.evaluate(test_set)` uses the name of the validation set."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[tuple[int, ...], int, bool]] = {}
        """For each name: the fingerprint, the step, and whether that fingerprint has been seen twice."""

    def name(self, given: str, fingerprint: tuple[int, ...], step: int, *, trains: bool) -> tuple[str, bool]:
        """The name, and whether the rows are those of its last evaluation. During training a set may be redrawn."""
        names = [given, *(f"{given}_{number}" for number in range(2, MAX_SPLITS))]
        for name in names:
            if name in self._latest and self._latest[name][0] == fingerprint:
                self._latest[name] = fingerprint, step, True
                return name, True
        for name in names:
            if name not in self._latest or (trains and self._latest[name][1] != step and not self._latest[name][2]):
                break
        is_new = name not in self._latest
        if not is_new or len(self._latest) < 2 * MAX_SPLITS:
            self._latest[name] = fingerprint, step, False
        return name, is_new


def metrics_of(logged: Mapping[str, Any], prefix: str) -> tuple[float | None, dict[str, float]]:
    """The loss, and the user's metrics without their prefix."""
    numbers = {
        key[len(prefix) + 1 :]: float(value)
        for key, value in logged.items()
        if isinstance(key, str) and key.startswith(f"{prefix}_") and isinstance(value, Real)
    }
    return numbers.pop("loss", None), {key: value for key, value in numbers.items() if not key.endswith(_NOT_METRICS)}
