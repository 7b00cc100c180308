"""Decides when a live run's report is saved, and what it says while the run is not over.

`report.json` is saved at each of the first 16 steps, at each new finding, before each checkpoint, and otherwise at most
every 10 seconds. The HTML page costs far more, and is saved before each checkpoint and otherwise at most every minute.
"""

import time
from dataclasses import replace

from trainguard.core.findings import Report
from trainguard.core.settings import Settings
from trainguard.engine import accounting
from trainguard.engine.errors import InternalError
from trainguard.engine.report_files import ReportFiles

NOT_ENDED = "the run had not ended when this was written: it is still going, or was killed"

# The report is saved at each of the first steps. Later, saving takes at most 1/2000 of the run's time.
FIRST_STEPS, MIN_PAUSE_SECONDS, PAUSE_PER_SECOND_SPENT = 16, 10.0, 2000
MIN_PAGE_PAUSE_SECONDS = 60.0


class ReportSaver:
    def __init__(self, report: Report, settings: Settings, files: ReportFiles | None) -> None:
        self._report, self._settings, self._saves = report, settings, 0
        self.files = files
        """Only on rank 0 of a live run."""
        self.is_open = False
        """Whether a loop is running."""
        self.may_continue = False
        """Another loop may follow the one that has ended, so the saved report does not say `pass` yet."""
        self.due = 0.0
        """When to save next if there is no new finding, by `time.monotonic`."""
        self._page_due = time.monotonic() + MIN_PAGE_PAUSE_SECONDS

    def save(self, *, page: bool | None = None) -> InternalError | None:
        if self.files is None:
            return None
        report = accounting.so_far(self._report, self._settings) if self.is_open else self._report
        if self.may_continue and report.verdict == "pass":
            report = replace(report, _unfinished=NOT_ENDED)
        return self.files.save(report, page=page)

    def save_between_loops(self, *, page: bool) -> InternalError | None:
        """As a loop begins or ends. If another may follow a clean one, the saved report is still true."""
        if self.may_continue and self._saves and (self.is_open or self._report.verdict == "pass"):
            return None
        return self.save(page=page)

    def save_progress(self, *, page: bool) -> InternalError | None:
        began = time.monotonic()
        if page := page or (self._saves >= FIRST_STEPS and began >= self._page_due):
            self._page_due = began + MIN_PAGE_PAUSE_SECONDS
        failure = self.save(page=page or None)
        self._saves += 1
        if self._saves >= FIRST_STEPS:
            now = time.monotonic()
            self.due = now + max(MIN_PAUSE_SECONDS, PAUSE_PER_SECOND_SPENT * (now - began))
        return failure
