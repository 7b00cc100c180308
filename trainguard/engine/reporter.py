"""Decides: collects what the rules say, has the ranks agree on it, tells the user once, and stops the run."""

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import astuple, replace
from pathlib import Path
from typing import NoReturn

from trainguard.distributed.group import Ranks, exit_without_traceback
from trainguard.distributed.relay import FindingRelay
from trainguard.engine.errors import InternalError, internal_error
from trainguard.engine.folding import fold, key
from trainguard.engine.log import log_finding, logger
from trainguard.engine.rule_set import Result, RuleSet
from trainguard.facts.ranks import Stall
from trainguard.findings import Coverage, Finding, Report, Skipped, record, set_ended, skip
from trainguard.render.html_report import report_html
from trainguard.render.json_report import report_json
from trainguard.render.text import describe, error_for

# What a vote leads to: nothing, a sum of the counts of what was checked, or an exchange of findings.
_QUIET, _TALLY, _NEWS = range(3)


class Reporter:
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
        self.raises, self._on_finding = raises, on_finding
        self._speaks = speaks and ranks.rank == 0
        self._page = folder / "report.html" if folder is not None and ranks.rank == 0 else None
        self._unsent = Report()
        self._shared_coverage = astuple(report.coverage)
        self._new: list[Finding] = []
        self._fatal: list[Finding] = []
        self._lock = threading.RLock()
        self._relay = FindingRelay(ranks, self) if ranks.size > 1 else None

    @property
    def has_fatal_finding(self) -> bool:
        return bool(self._fatal)

    @property
    def has_new_findings(self) -> bool:
        return bool(self._new or self._fatal)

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

    def skip(self, entry: Skipped | InternalError) -> None:
        gap = isinstance(entry, InternalError)
        if skip(self.report, entry.rule, entry.reason, gap=gap):
            skip(self._unsent, entry.rule, entry.reason, gap=gap)
            if gap:
                logger.warning("trainguard skipped %s: %s", entry.rule, entry.reason)

    def settle(self, *ballot: int, cause: BaseException | None = None, final: bool = False) -> list[int]:
        """A collective: every rank raises, or none. Returns the largest of each value in `ballot` over the ranks."""
        unsent = self._unsent.findings or self._unsent.skipped
        wish = _NEWS if self.has_new_findings or (final and unsent) else _TALLY if final else _QUIET
        try:
            news, *outcome = self.ranks.vote([wish, *ballot])
            if news == _QUIET:
                return outcome
            if self.ranks.size > 1:
                self._tally()
                if news == _NEWS:
                    self._merge()
            self.announce()
            if self._fatal:
                self.ranks.vote([0])  # The launcher kills rank 0 as soon as another rank exits.
        except RuntimeError as error:
            if self.ranks.size > 1:
                self.abandon(error)  # A collective fails when another rank has stopped, and it may have said why.
            raise
        if self._fatal:
            self._stop(cause)
        return outcome

    def abandon(self, cause: BaseException | None) -> None:
        """Raise for any error of this rank or posted by another, although the others may be in some collective."""
        if self._relay is None:
            self.announce()
        else:
            own, self._unsent.findings = self._unsent.findings, []
            errors = self._relay.conclude(own)
            if self.ranks.rank != 0:
                self._adopt(errors)
        if self._fatal:
            self._stop(cause)

    def watch_for_stalls(self, judge: RuleSet, occasion: Callable[[], tuple[int | None, str | None]]) -> None:
        """From now on, while the ledger is open. `occasion` gives the step and the split."""
        if (courier := self._relay) is None or not judge.wants(Stall):
            return

        def emit(stall: Stall) -> None:
            step, split = occasion()
            findings = [result for result in judge(stall) if isinstance(result, Finding)]
            # A slow rank may yet arrive, so no setting turns this into an error.
            levels = [replace(f, severity="warning") if f.severity == "error" else f for f in findings]
            courier.warn([replace(finding, step=step, split=split) for finding in levels])

        courier.watch_for_stalls(emit)

    def open(self) -> None:
        set_ended(self.report, False)
        self.save()
        if self._page is not None:
            with suppress(OSError):
                self._page.unlink()  # If this run is killed, an earlier one's page must not pass for its own.
        if self._relay is not None:
            self._relay.open()

    def close(self, *, ended: bool) -> None:
        if self._relay is not None:
            self._relay.close(ended=ended)
        set_ended(self.report, ended)
        self.save()
        self._save_page()

    def _save_page(self) -> None:
        if self._page is None or any(entry.rule == "report" for entry in self.report.skipped):
            return
        try:
            with self._lock:
                write_atomically(self._page, report_html(self.report))
        except Exception as error:
            logger.warning("trainguard could not write %s: %s", self._page, describe(error))
            self._page = None

    def save(self) -> None:
        if self.folder is None or self.ranks.rank != 0:
            return
        try:
            with self._lock:
                write_atomically(self.folder / "report.json", report_json(self.report))
        except OSError as error:
            self.skip(InternalError("report", f"{self.folder} cannot be written: {error.strerror or error}"))
        except Exception as error:
            self.skip(internal_error("report", error))

    def receive(self, findings: list[Finding]) -> None:
        """Take in what was found on another rank, or in another thread."""
        for finding in findings:
            self._record(finding)

    def errors(self) -> list[Finding]:
        """The findings that are about to stop the run."""
        with self._lock:
            return self._merged(self._fatal)

    def _record(self, finding: Finding) -> None:
        with self._lock:
            if fold(self.report, finding):
                self._new.append(finding)
            if self.raises and finding.severity == "error":
                self._fatal.append(finding)

    def _adopt(self, errors: list[Finding]) -> None:
        """Rank 0's diagnosis already counts this rank's part in it."""
        keys = set(map(key, errors))
        with self._lock:
            self.report.findings[:] = [known for known in self.report.findings if key(known) not in keys]
            self.receive(errors)
            self._new.clear()

    def _tally(self) -> None:
        shared = self._shared_coverage
        own = [now - then for now, then in zip(astuple(self.report.coverage), shared, strict=True)]
        self._shared_coverage = tuple(map(sum, zip(shared, self.ranks.total(own), strict=True)))
        vars(self.report.coverage).update(vars(Coverage(*self._shared_coverage)))

    def _merge(self) -> None:
        for rank, other in enumerate(self.ranks.exchange(self._unsent)):
            if rank != self.ranks.rank:
                self.receive(other.findings)
                for entry in other.skipped:
                    skip(self.report, entry.rule, entry.reason, gap=other._has_gap)
        self._unsent = Report()

    def _merged(self, findings: list[Finding]) -> list[Finding]:
        """The findings as the report has them, with their repeats folded in."""
        keys = set(map(key, findings))
        return [known for known in self.report.findings if key(known) in keys]

    def announce(self) -> None:
        """Save and print what is new."""
        with self._lock:
            new, self._new = self._merged(self._new), []
        if new:
            self.save()
        for finding in new if self._speaks else ():
            # In a single process the exception itself is the message.
            if not (self.raises and finding.severity == "error" and self.ranks.size == 1):
                log_finding(finding)
            try:
                if self._on_finding is not None:
                    self._on_finding(finding)
            except Exception as error:
                self.skip(InternalError("on_finding", f"it raised {error!r}"))

    def _stop(self, cause: BaseException | None) -> NoReturn:
        fatal, self._fatal = self._fatal, []
        latest = {key(finding): finding for finding in reversed(fatal)}
        # A fault that an earlier call already raised for is reported where it is now.
        error = error_for(
            known if known.step == (now := latest[key(known)]).step else now for known in self._merged(fatal)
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
