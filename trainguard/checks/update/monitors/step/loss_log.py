"""Collects the values of each step, for the rules about the loss curve and for the report's chart."""

from math import isfinite

from trainguard.checks.update.facts.losses import LossHistory, StepLosses
from trainguard.checks.update.facts.nonfinite import NonfiniteStep
from trainguard.core.report_data import History
from trainguard.engine.reporter import Reporter

JUDGED_TOGETHER = 16
"""How many steps are collected before the rules get their losses."""

Step = tuple[int, float, float | None, tuple[int, ...]]
"""A step's number, loss, gradient norm and rows."""


class LossLog:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._history = reporter.report._data.losses = History()
        self.pending: list[Step] = []

    def flush(self) -> None:
        steps, self.pending = self.pending, []
        if not steps:
            return
        self._history.extend([step[:3] for step in steps])
        self._reporter.checked(NonfiniteStep)
        finite = [(number, loss, rows) for number, loss, norm, rows in steps if isfinite(loss + (norm or 0))]
        self._reporter.emit(StepLosses(finite))

    def emit_history(self) -> None:
        if finite := [point for point in self._history.points if isfinite(point[1])]:
            self._reporter.emit(LossHistory(finite[-1][0], tuple(point[1] for point in finite)))
