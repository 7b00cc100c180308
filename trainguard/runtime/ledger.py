"""Decides: collects what the rules say, has the ranks agree on it, tells the user once, and stops the run."""

import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import astuple, replace
from pathlib import Path
from typing import NoReturn

from trainguard.findings import Coverage, Finding, Report, Skipped, record, set_ended, skip
from trainguard.render.json_report import report_json
from trainguard.render.text import error_for
from trainguard.runtime.containment import Mishap, mishap
from trainguard.runtime.judge import Result
from trainguard.runtime.log import log_finding, logger
from trainguard.runtime.ranks import Ranks, exit_without_traceback


class Ledger:
    def __init__(
        self,
        report: Report,
        ranks: Ranks,
        *,
        raises: bool,
        speaks: bool = True,
        folder: Path | None = None,
        on_finding: Callable[[Finding], None] | None = None,
    ) -> None:
        self.report, self.ranks, self.folder = report, ranks, folder
        self._raises, self._on_finding = raises, on_finding
        self._speaks = speaks and ranks.rank == 0
        self._unsent = Report()
        self._shared_coverage = astuple(report.coverage)
        self._new: list[Finding] = []
        self._fatal: list[Finding] = []
        self._lock = threading.RLock()

    @property
    def doomed(self) -> bool:
        return bool(self._fatal)

    def add(self, results: Iterable[Result], step: int | None, split: str | None) -> None:
        for result in results:
            if isinstance(result, Finding):
                ranks = result.ranks or ((self.ranks.rank,) if self.ranks.size > 1 else ())
                finding = replace(result, step=result.step or step, split=result.split or split, ranks=ranks)
                self._record(finding)
                if self.ranks.size > 1:
                    record(self._unsent, finding)
            else:
                self.skip(result)

    def skip(self, entry: Skipped | Mishap) -> None:
        gap = isinstance(entry, Mishap)
        if skip(self.report, entry.rule, entry.reason, gap=gap):
            skip(self._unsent, entry.rule, entry.reason, gap=gap)
            if gap:
                logger.warning("trainguard skipped %s: %s", entry.rule, entry.reason)

    def settle(self, *ballot: int, cause: BaseException | None = None, final: bool = False) -> list[int]:
        """A collective: every rank raises, or none. Returns the largest of each value in `ballot` over the ranks."""
        news, *outcome = self.ranks.vote([final or bool(self._new or self._fatal), *ballot])
        if news:
            if self.ranks.size > 1:
                self._merge()
            self._announce()
        if self._fatal:
            self.ranks.vote([0])  # The launcher kills rank 0 as soon as another rank exits.
            self._stop(cause)
        return outcome

    def abandon(self, cause: BaseException | None) -> None:
        """Raise for any error of this rank or posted by another, although the others may be in some collective."""
        with self._lock:
            own = [finding for finding in self._fatal if self.ranks.rank in finding.ranks]
            posted = self.ranks.post(own) if own else None
            self._read_posts()
            self._announce()
        if posted and self.ranks.rank == 0:
            self.ranks.acknowledge()
        elif posted and not self.ranks.was_heard(posted):
            for finding in own:
                log_finding(finding)
        if self._fatal:
            self._stop(cause)

    def open(self) -> None:
        set_ended(self.report, False)
        self.save()
        if self.ranks.size > 1 and self.ranks.rank == 0:
            self.ranks.listen(self._poll)

    def close(self, *, ended: bool) -> None:
        self.ranks.stop_listening()
        set_ended(self.report, ended)
        self.save()

    def save(self) -> None:
        if self.folder is None or self.ranks.rank != 0:
            return
        try:
            with self._lock:
                write_atomically(self.folder / "report.json", report_json(self.report))
        except OSError as error:
            self.skip(Mishap("report", f"{self.folder} cannot be written: {error.strerror or error}"))
        except Exception as error:
            self.skip(mishap("report", error))

    def _record(self, finding: Finding) -> None:
        with self._lock:
            if record(self.report, finding):
                self._new.append(finding)
            if self._raises and finding.severity == "error":
                self._fatal.append(finding)

    def _merge(self) -> None:
        own = astuple(self.report.coverage)
        self._unsent.coverage = Coverage(*(now - then for now, then in zip(own, self._shared_coverage, strict=True)))
        for rank, other in enumerate(self.ranks.exchange(self._unsent)):
            if rank == self.ranks.rank:
                continue
            for finding in other.findings:
                self._record(finding)
            for entry in other.skipped:
                skip(self.report, entry.rule, entry.reason, gap=other._has_gap)
            for name, value in vars(other.coverage).items():
                vars(self.report.coverage)[name] += value
        self._unsent, self._shared_coverage = Report(), astuple(self.report.coverage)

    def _read_posts(self) -> None:
        for finding in self.ranks.unread() if self.ranks.size > 1 else ():
            self._record(finding)

    def _poll(self) -> None:
        with self._lock:
            before = len(self._fatal)
            self._read_posts()
            if len(self._fatal) > before:
                self._announce()
                self.ranks.acknowledge()

    def _merged(self, findings: list[Finding]) -> list[Finding]:
        """The findings as the report has them, with their repeats folded in."""
        keys = {(finding.rule, finding.split, finding.location) for finding in findings}
        return [known for known in self.report.findings if (known.rule, known.split, known.location) in keys]

    def _announce(self) -> None:
        with self._lock:
            new, self._new = self._merged(self._new), []
        if new:
            self.save()
        for finding in new if self._speaks else ():
            # In a single process the exception itself is the message.
            if not (self._raises and finding.severity == "error" and self.ranks.size == 1):
                log_finding(finding)
            try:
                if self._on_finding is not None:
                    self._on_finding(finding)
            except Exception as error:
                self.skip(Mishap("on_finding", f"it raised {error!r}"))

    def _stop(self, cause: BaseException | None) -> NoReturn:
        fatal, self._fatal = self._fatal, []
        latest = {(finding.rule, finding.split, finding.location): finding for finding in reversed(fatal)}
        # A fault that an earlier call already raised for is reported where it is now.
        error = error_for(
            known if known.step == (now := latest[known.rule, known.split, known.location]).step else now
            for known in self._merged(fatal)
        )
        if self.ranks.size > 1:
            exit_without_traceback(error)
        raise error from cause


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
