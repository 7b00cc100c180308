"""Adds findings to the report once each, and holds those that have yet to be logged or raised."""

import threading
from collections.abc import Iterable
from dataclasses import replace

from trainguard.core.findings import Finding, Report, Withdrawal, identity, record


class PendingFindings:
    """Findings may arrive from another thread, so whoever reads the report during a run takes `lock`."""

    def __init__(self, report: Report, *, raises: bool) -> None:
        self._report, self.lock = report, threading.RLock()
        self.raises = raises
        """Whether an error stops the run."""
        self.new: list[Finding] = []
        """The findings that have not been logged."""
        self.fatal: list[Finding] = []
        """The findings that are about to stop the run."""

    def receive(self, findings: Iterable[Finding]) -> None:
        """Add findings that already have their step, split and ranks."""
        with self.lock:
            for finding in findings:
                if record(self._report, finding):
                    self.new.append(finding)
                if self.raises and finding.severity == "error":
                    self.fatal.append(finding)

    def adopt(self, errors: list[Finding]) -> None:
        """Replace this rank's findings with rank 0's, which already count them."""
        keys = set(map(identity, errors))
        with self.lock:
            self._report.findings[:] = [known for known in self._report.findings if identity(known) not in keys]
            self.receive(errors)
            self.new.clear()

    def withdraw(self, withdrawal: Withdrawal) -> None:
        with self.lock:
            for place, known in enumerate(self._report.findings):
                if (known.rule, known.location, known.severity) == (withdrawal.rule, withdrawal.location, "warning"):
                    note = replace(known, severity="note", message=withdrawal.message, fix="")
                    self._report.findings[place] = note
                    self.new.append(note)

    def errors(self) -> list[Finding]:
        with self.lock:
            return self._as_reported(self.fatal)

    def take_new(self) -> list[Finding]:
        with self.lock:
            new, self.new = self._as_reported(self.new), []
        return new

    def take_fatal(self) -> list[Finding]:
        """A fault that was already raised at an earlier step is returned with its current step and rows."""
        fatal, self.fatal = self.fatal, []
        latest = {identity(finding): finding for finding in reversed(fatal)}
        return [
            known if known.step == (now := latest[identity(known)]).step else now for known in self._as_reported(fatal)
        ]

    def _as_reported(self, findings: list[Finding]) -> list[Finding]:
        """The findings as the report has them, with their repeats counted."""
        keys = set(map(identity, findings))
        return [known for known in self._report.findings if identity(known) in keys]
