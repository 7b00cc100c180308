"""Which training batches are counted, and which of them stand for the model as it is now."""

from collections import deque
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from trainguard.checks.results.readers.sums import LANGUAGE, Sums
from trainguard.checks.results.readers.tokens import Frequencies
from trainguard.checks.results.readers.watched_pass import Counted
from trainguard.core.results.counts import Counts, TokenCounts

PERIOD = 16
"""Every batch whose number is a multiple of this reaches `Monitor.sample` before its pass."""
# Up to a batch number: how many batches of each period are counted. After the last, one of each late period is.
_DENSE_UNTIL = 512
_SCHEDULE = ((64, PERIOD), (128, 4), (_DENSE_UNTIL, 2), (2048, 1))
_LATE_PERIOD = 4 * PERIOD
_MAX_BATCHES, _ENOUGH_BATCHES = 64, 16
_ENOUGH_ROWS = 512
# A collapse leaves less than this share of the gain on so many earlier rows, and takes so many standard errors.
_LEFT, _EARLIER_ROWS, _MIN_LATER_ROWS, _CERTAIN = 1 / 3, 128, 24, 3.0


def last_counted(number: int, planned: int) -> int:
    """Where the run of counted batches ends that begins with the first batch or a multiple of `PERIOD`. 0 for none.

    The first half of the `planned` batches is not counted more densely than the second, which gives the result.
    """
    place = max(number, min(planned // 2, _DENSE_UNTIL - 1)) if number >= PERIOD else number
    length = next((batches for end, batches in _SCHEDULE if place < end), number % _LATE_PERIOD == 0)
    return number - number % PERIOD + length - 1 if length else 0


def next_measurement(step: int, planned: int | None, *, of_losses: bool) -> int:
    """Up to 8 in a short run, and a few dozen in a long one. Other rules follow the losses more closely."""
    longest = 1024 if planned is None else max(planned // 32, 128)
    return step + (min(step, longest) if of_losses else min(step // 2, longest, (planned or 8 * step) // 8))


class Window:
    """The sums of the latest counted batches."""

    def __init__(self) -> None:
        self._batches: deque[tuple[int, Sums]] = deque(maxlen=_MAX_BATCHES)
        self._frequencies = Frequencies()

    def add(self, step: int, counted: Counted) -> None:
        self._batches.append((step, counted.sums))
        while self._batches[0][0] < step / 3:  # Too old to be counted, or to show a collapse.
            self._batches.popleft()
        if counted.tokens is not None:
            self._frequencies.add(counted.tokens)

    def counts(self, step: int, first: int) -> Counts | None:
        """Of the last quarter of the steps since `first`, or the last half if that has too few rows.

        Batches from before a collapse are dropped, as they would hide it for a long time.
        """
        for _ in range(_before_collapse([sums for _, sums in self._batches])):
            self._batches.popleft()
        total, steps = None, max(step - first, 1)
        for taken, (at, sums) in enumerate(reversed(self._batches)):
            age, rows = (step - at) / steps, total.rows if total else 0
            is_enough = rows >= 2 * _ENOUGH_ROWS and taken >= _ENOUGH_BATCHES
            if age >= 0.5 or (age >= 0.25 and rows >= _ENOUGH_ROWS) or is_enough:
                break
            total = sums if total is None else total + sums
        return None if total is None else self._frequencies.beside(total.counts())


def _before_collapse(batches: Sequence[Sums]) -> int:
    """How many of the batches came before predictions of classes lost most of their gain over chance for good."""
    if len(batches) < 2 or batches[0].task in (LANGUAGE, "regression"):
        return 0
    totals = np.cumsum([(0, 0, 0), *(sums.gain_parts for sums in batches)], axis=0)
    cuts = totals[:, 0]
    starts = np.maximum(np.searchsorted(cuts, cuts - _EARLIER_ROWS, "right") - 1, 0)
    sides = np.array([totals - totals[starts], totals[-1] - totals])
    with np.errstate(all="ignore"):
        before, after = sides[..., 1] / sides[..., 2]
        fall = (before - after) / np.sqrt((1 / np.minimum(sides[..., 0], 2 * sides[..., 2])).sum(0))
    found = (fall > _CERTAIN) & (after < _LEFT * before) & (sides[1, :, 0] >= _MIN_LATER_ROWS)
    return int(np.where(found, fall, 0).argmax())


class SampledTargets:
    """For a language model whose step losses are a cross-entropy per token, so that no pass need be watched."""

    def __init__(self) -> None:
        self._frequencies = Frequencies()
        self._batches = self._rows = self._tokens = 0

    def add(self, rows: int, tokens: np.ndarray) -> None:
        self._frequencies.add(tokens)
        self._batches, self._rows, self._tokens = self._batches + 1, self._rows + rows, self._tokens + len(tokens)

    def counts(self, losses: Sequence[float], accumulation: int) -> Counts | None:
        """The rows and tokens behind the losses are estimated from those of the sampled batches."""
        scale = len(losses) * accumulation / max(self._batches, 1)
        if not (tokens := round(self._tokens * scale)):
            return None
        return self._frequencies.beside(TokenCounts(round(self._rows * scale), tokens, fmean(losses) * tokens))
