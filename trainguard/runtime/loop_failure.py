"""Diagnoses an exception that has left a hand-written loop, such as one from the loop's own loss.

The exception cannot be replaced by then. So the finding is logged, and added to it as a note, which a traceback shows
last. If the program catches the exception and goes on to another update, the finding is dropped.
"""

from contextlib import suppress
from typing import NamedTuple

from trainguard.checks.batch.readers.failed_loss import is_from_a_loss, label_in_traceback
from trainguard.checks.run.facts.memory import OutOfMemory
from trainguard.compat.accelerate_ import retries_with_smaller_batches
from trainguard.compat.models import is_out_of_memory
from trainguard.core.facts.batch import Batch
from trainguard.core.facts.crash import Crash
from trainguard.core.findings import Finding, TrainGuardError
from trainguard.engine.log import log_finding
from trainguard.inspection.source import causes, describe
from trainguard.render.text import finding_text
from trainguard.runtime import out_of_memory
from trainguard.runtime.failed_step import FailedStep
from trainguard.runtime.guard import Guard
from trainguard.tracing.kernel_errors import kernel_fault
from trainguard.tracing.views import is_view_error, untraced_view

_NOTE = "trainguard "


class _Interrupted(NamedTuple):
    batch: Batch
    step: int | None
    split: str
    before_backward: bool


class LoopFailure:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self.before_backward = False
        """The loop has a batch, and has not passed its loss to `backward`."""
        self.interrupted: _Interrupted | None = None
        """The step that an exception has left, until that exception is known or the loop takes another batch."""
        self.findings: list[Finding] = []
        """What `explain` has added to the report since the last update."""

    def note_step(self) -> None:
        """An exception has left the loop's body. Of nested loops, the innermost counts."""
        if self.interrupted is None:
            trains, updates = self._guard.batch_split == "train", self._guard.run.updates
            step, split = (updates + 1, "train") if trains else (updates or None, "eval")
            self.interrupted = _Interrupted(self._guard.batch, step, split, self.before_backward)

    def explain(self, error: BaseException) -> None:
        reporter, interrupted, self.interrupted = self._guard.reporter, self.interrupted, None
        if interrupted is None or not isinstance(error, Exception) or _is_explained(error):
            return
        with reporter.at(interrupted.step, interrupted.split), reporter.catch_internal("batch"):
            if not self._errors_here():
                self._add_findings(error, interrupted)
            for finding in self._errors_here():
                error.add_note(_NOTE + finding_text(finding))

    def drop_findings(self) -> None:
        """The run has survived the exception."""
        dropped, self.findings = self.findings, []
        reporter = self._guard.reporter
        with reporter.pending.lock:
            reporter.report.findings[:] = [each for each in reporter.report.findings if each not in dropped]
        reporter.save_progress()

    def _errors_here(self) -> list[Finding]:
        reporter = self._guard.reporter
        here = (each for each in reporter.report.findings if (each.step, each.split) == (reporter.step, reporter.split))
        return [each for each in here if each.severity == "error"]

    def _add_findings(self, error: Exception, interrupted: _Interrupted) -> None:
        """The other ranks may be gone, so this rank logs what it finds, and nothing is raised."""
        reporter = self._guard.reporter
        known, fatal, unsent = len(reporter.report.findings), reporter.pending.fatal[:], reporter.unsent.findings[:]
        if is_out_of_memory(error):
            if not retries_with_smaller_batches():
                with reporter.catch_internal(OutOfMemory):
                    reporter.emit(out_of_memory.fact_for(self._guard, error, interrupted.batch, interrupted.split))
        elif interrupted.before_backward and is_from_a_loss(error):
            self._diagnose(error, interrupted.batch)
        reporter.pending.fatal, reporter.unsent.findings = fatal, unsent
        self.findings += (found := reporter.report.findings[known:])
        for finding in found:
            with suppress(ValueError):
                reporter.pending.new.remove(finding)
            log_finding(finding)
        if reporter.saver.is_open:
            reporter.save_progress(page=True)
        elif found:
            reporter.close(ended=False, cause=error)

    def _diagnose(self, error: Exception, batch: Batch) -> None:
        guard, reporter = self._guard, self._guard.reporter
        if is_view_error(error):
            reporter.emit(untraced_view(error))
        else:
            reporter.emit(kernel_fault(error) or label_in_traceback(error, batch) or Crash(describe(error), batch))
        if (step := FailedStep.of(error, batch, reporter, None)) is not None:
            step.report(reporter, guard.run.dry_run)


def _is_explained(error: Exception) -> bool:
    is_noted = any(str(note).startswith(_NOTE) for note in getattr(error, "__notes__", ()))
    return is_noted or any(isinstance(cause, TrainGuardError) for cause in causes(error))
