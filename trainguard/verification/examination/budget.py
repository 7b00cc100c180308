"""Shares out the time, and shows progress."""

import sys
from time import monotonic

SECONDS = 60.0
_OVERTIME = 0.5
"""As a share of the budget: for stages that would otherwise get too few rows to be judged."""
_MARGIN = 1.25
_QUIET_SECONDS = 3.0
"""A small model is usually done by then, and shows nothing."""


class Budget:
    def __init__(self, *, is_slow: bool) -> None:
        self._began = self._shown = monotonic()
        self._end = self._stage_end = self._began + SECONDS
        self._is_slow, self._stage = is_slow, ""
        self.ran_out = False
        """Whether any stage has had to leave something out."""
        self._round, self._done = 1, 0

    def begin(self, stage: str, share: float) -> None:
        """The stage may take this share of the time that is left."""
        now = monotonic()
        self._stage, self._stage_end = stage, now + share * (self._end - now)
        self._round, self._done = 1, 0
        if self.left > 0 and (self._is_slow or now - self._began > _QUIET_SECONDS):
            self._show(stage)

    @property
    def left(self) -> float:
        """For this stage."""
        return self._stage_end - monotonic()

    def allows(self, seconds: float) -> bool:
        self.ran_out |= seconds >= self.left
        return seconds < self.left

    def extend(self, seconds: float) -> None:
        """Leaves the stage this long, at no cost to later ones, if there is enough overtime left."""
        spare = self._began + (1 + _OVERTIME) * SECONDS - self._end
        if seconds - self.left < spare:
            more = max(min(_MARGIN * seconds - self.left, spare), 0)
            self._end, self._stage_end = self._end + more, self._stage_end + more

    @property
    def shortage(self) -> str:
        return f"the model is too slow on this device for the time budget of {SECONDS:g} seconds"

    def progress(self, done: int, total: int, unit: str) -> None:
        """A stage may count from the start several times. Only its first count is shown."""
        self._round, self._done = self._round + (done < self._done), done
        if done < total and monotonic() - self._shown > _QUIET_SECONDS:
            self._show(f"still {self._stage}" if self._round > 1 else f"{self._stage}, {done} of {total} {unit} done")

    def _show(self, text: str) -> None:
        self._shown = monotonic()
        spent, whole = self._shown - self._began, self._end - self._began
        so_far = f"{spent:.0f} s so far, " if spent >= 1 else "time "
        print(f"trainguard: {text} ({so_far}limit {whole:.0f} s)", file=sys.stderr, flush=True)
