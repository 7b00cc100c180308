"""Counts the steps that a gradient scaler or DeepSpeed skips."""

from math import isfinite

from trainguard.checks.monitor import Run
from trainguard.checks.update.facts.nonfinite import DroppedStep, SkippedSteps
from trainguard.checks.update.monitors.step.loss_log import Step
from trainguard.compat.deepspeed_ import ZeroStep
from trainguard.engine.reporter import Reporter


class SkippedStepWatch:
    def __init__(self, run: Run, reporter: Reporter, zero: ZeroStep | None) -> None:
        self._run, self._reporter, self._zero = run, reporter, zero
        self._in_a_row = 0

    def after_update(self, step: Step) -> None:
        _, loss, norm, rows = step
        # A fused optimizer skips inside its kernel, where accelerate does not see it.
        skipped = not isfinite(norm or 0) or getattr(self._run.optimizer, "step_was_skipped", False)
        self._in_a_row = self._in_a_row + 1 if skipped else 0
        if skipped and self._zero is not None and not self._zero.scales_loss:
            self._report_dropped(loss, rows)
        elif skipped:
            self._reporter.emit(SkippedSteps(self._in_a_row, rows))

    def _report_dropped(self, loss: float, rows: tuple[int, ...]) -> None:
        """All ranks skip together. If some had a loss that was not finite, only those report it."""
        finite = self._run.sync.gather("dropped step", isfinite(loss)) or ()
        if all(finite) or not isfinite(loss):
            self._reporter.emit(DroppedStep(loss, rows))
