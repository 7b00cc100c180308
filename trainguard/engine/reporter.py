"""Takes facts, has the rules judge them, keeps the report, and tells the user each thing once."""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainguard.checks.rewards.facts import RewardFailure
from trainguard.core.catalogue import catalogue
from trainguard.core.facts.forward import FailedPass
from trainguard.core.facts.setup import Setup
from trainguard.core.findings import (
    UNFINISHED,
    Finding,
    LiveOnly,
    NotApplicable,
    Report,
    Skipped,
    TrainGuardError,
    Unknown,
    Withdrawal,
    identity,
    record,
    set_ended,
    skip,
)
from trainguard.core.settings import Settings, resolve
from trainguard.engine import accounting
from trainguard.engine.errors import LOST, InternalError, LostDevice, also_like, internal_error
from trainguard.engine.log import log_finding, logger
from trainguard.engine.report_files import Pace, ReportFiles
from trainguard.engine.rule_set import RuleSet
from trainguard.render.text import describe, error_for

_NONE: frozenset[str] = frozenset()
_GOING_ON = "the run had not ended when this was written: it is still going, or was killed"


class Reporter:
    """A `live` one logs its findings, and has errors stop the run."""

    def __init__(
        self,
        settings: Settings | None = None,
        report: Report | None = None,
        *,
        live: bool = False,
        files: ReportFiles | None = None,
        on_finding: Callable[[Finding], None] | None = None,
    ) -> None:
        settings = settings or resolve()
        self.settings, self.report, self.live = settings, Report() if report is None else report, live
        self.rules = RuleSet(settings)
        self.setup = Setup()
        self.raises = live and settings.on_error == "raise"
        self.step: int | None = None
        self.split: str | None = None
        self.new: list[Finding] = []
        """The findings that the user has not been told of."""
        self.fatal: list[Finding] = []
        """The findings that are about to stop the run."""
        self.unsent = Report()
        """What the other ranks have not been told of."""
        self.rank: int | None = None
        """Set in a run of several ranks."""
        self.files, self.pace = files, Pace()
        self._on_finding, self.is_open = on_finding, False
        self.may_go_on = False
        """A loop may follow one that has ended, so the saved report does not say `pass` yet."""
        self.on_lost_device: Callable[[str], Any] = str
        self._lock = threading.RLock()

    @property
    def folder(self) -> Path | None:
        """The run's folder, on rank 0 of a live run."""
        return None if self.files is None else self.files.folder

    def emit(self, fact: Any, split: str | None = None) -> None:
        """Judge a fact, or list a `Skipped` or an `InternalError`."""
        idle: Any = ()
        if results := self.rules.judge(fact, self.setup):
            self.add(results, split)
            idle = [result.rule for result in results if isinstance(result, NotApplicable)]
        self.report._accounts.judged |= self.rules.by_fact.get(type(fact), _NONE).difference(idle)

    def add(self, results: Iterable[Finding | Skipped], split: str | None = None) -> None:
        for result in results:
            if not isinstance(result, Finding):
                self._list(result)
            elif isinstance(result, Withdrawal):
                self._withdraw(result)
            elif not self._is_symptom(result):
                ranks = result.ranks or (() if self.rank is None else (self.rank,))
                step, where = result.step or self.step, result.split or split or self.split
                self.receive([finding := replace(result, step=step, split=where, ranks=ranks)])
                if self.rank is not None:
                    record(self.unsent, finding)

    def wants(self, *fact_types: type) -> bool:
        """Whether any rule that is on judges such facts, so that they are worth observing."""
        return bool(self.rules.readers(*fact_types))

    def skip(self, reason: str, *fact_types: type) -> None:
        self.add(Skipped(rule, reason) for rule in self.rules.readers(*fact_types))

    def leave_to_run(self, reason: str, *fact_types: type) -> None:
        """In preflight: only the live guard can observe these."""
        self.add(LiveOnly(rule, reason) for rule in self.rules.readers(*fact_types))

    def checked(self, *parts: str | type) -> None:
        """For these rules, or those of these facts: the fault was looked for, whether or not a fact came of it."""
        self.report._accounts.judged.update(set(self._names(parts)) - self.settings.ignore)

    def not_applicable(self, reason: str, *parts: str | type) -> None:
        self.add(NotApplicable(rule, reason) for rule in self._names(parts))

    def has_error(self, *rules: str) -> bool:
        return any(finding.rule in rules and finding.severity == "error" for finding in self.report.findings)

    def would_stop(self, fact: Any) -> bool:
        results = self.rules.judge(fact, self.setup)
        return self.settings.on_error == "raise" and any(getattr(r, "severity", None) == "error" for r in results)

    @contextmanager
    def catch_internal(self, *parts: str | type) -> Iterator[None]:
        """A bug of trainguard's own becomes a `skipped` entry for these families, or for the rules of these facts."""
        try:
            yield
        except TrainGuardError:
            raise
        except Exception as error:
            self.failed(error, *parts)

    def failed(self, error: Exception, *parts: str | type) -> None:
        self.add(internal_error(name, error) for name in dict.fromkeys(self._names(parts)))

    def receive(self, findings: Iterable[Finding]) -> None:
        """Take in findings that have their place already, such as those of another rank or another thread."""
        with self._lock:
            for finding in findings:
                if record(self.report, finding):
                    self.new.append(finding)
                if self.raises and finding.severity == "error":
                    self.fatal.append(finding)

    def adopt(self, errors: list[Finding]) -> None:
        """Take in rank 0's diagnosis, which already counts this rank's part in it."""
        keys = set(map(identity, errors))
        with self._lock:
            self.report.findings[:] = [known for known in self.report.findings if identity(known) not in keys]
            self.receive(errors)
            self.new.clear()

    def errors(self) -> list[Finding]:
        with self._lock:
            return self._as_reported(self.fatal)

    def flush(self) -> None:
        """Save and print what is new."""
        with self._lock:
            new, self.new = self._as_reported(self.new), []
        if new:
            self._save()
        for finding in new if self.live and not self.rank else ():
            # In a single process the exception itself is the message.
            if not (self.raises and finding.severity == "error" and self.rank is None):
                log_finding(finding)
            try:
                if self._on_finding is not None:
                    self._on_finding(finding)
            except Exception as error:
                self._list(InternalError("on_finding", f"it raised {error!r}"))

    def take_error(self, cause: BaseException | None = None) -> TrainGuardError:
        """The exception for the fatal findings. A fault that was raised for before is reported where it is now."""
        fatal, self.fatal = self.fatal, []
        latest = {identity(finding): finding for finding in reversed(fatal)}
        error = error_for(
            known if known.step == (now := latest[identity(known)]).step else now for known in self._as_reported(fatal)
        )
        is_own = {finding.rule for finding in fatal} <= set(self.rules.readers(FailedPass, RewardFailure))
        return also_like(error, cause) if is_own and cause is not None else error

    def open(self) -> None:
        set_ended(self.report, False, _GOING_ON if self.live else UNFINISHED)
        accounting.reopen(self.report)
        self.is_open, self.report._data.job = True, self.setup.job
        self._save(page=False)

    def save_progress(self, *, page: bool = False) -> None:
        """Call it when `pace.due` has come, and before a checkpoint is written."""
        began = time.monotonic()
        self._save(page=page or self.pace.is_past_first_steps or None)
        self.pace.note(time.monotonic() - began)

    def close(self, *, ended: bool, cause: BaseException | None = None) -> None:
        """Without a `cause`, the exception that is being handled counts as one."""
        set_ended(self.report, ended, _interruption(cause or sys.exception()) if self.live else UNFINISHED)
        self.is_open, self.report._data.job = False, self.setup.job
        accounting.settle(self.report, self.settings, live=self.live)
        self._save(page=True)

    def _names(self, parts: Iterable[str | type]) -> list[str]:
        return [name for part in parts for name in ([part] if isinstance(part, str) else self.rules.readers(part))]

    def _withdraw(self, withdrawal: Withdrawal) -> None:
        with self._lock:
            for place, known in enumerate(self.report.findings):
                if (known.rule, known.location, known.severity) == (withdrawal.rule, withdrawal.location, "warning"):
                    note = replace(known, severity="note", message=withdrawal.message, fix="")
                    self.report.findings[place] = note
                    self.new.append(note)

    def _is_symptom(self, finding: Finding) -> bool:
        causes = rule.suppressed_by if (rule := catalogue().get(finding.rule)) else ()
        return any(known.rule in causes for known in self.report.findings)

    def _list(self, entry: Skipped) -> None:
        accounts, incomplete = self.report._accounts, isinstance(entry, InternalError)
        if isinstance(entry, NotApplicable):
            (accounts.unknown if isinstance(entry, Unknown) else accounts.inapplicable).setdefault(
                entry.rule, entry.reason
            )
            return
        if isinstance(entry, LiveOnly):
            accounts.live_only.add(Skipped(entry.rule, entry.reason))
        if incomplete:
            accounts.failed.update(rule.id for rule in catalogue().values() if entry.rule in (rule.family, "all"))
        if skip(self.report, entry.rule, entry.reason, incomplete=incomplete):
            skip(self.unsent, entry.rule, entry.reason, incomplete=incomplete)
            is_first = sum(known.reason == entry.reason for known in self.report.skipped) == 1
            if incomplete and is_first and not isinstance(entry, LostDevice):
                logger.warning("trainguard skipped %s: %s", entry.rule, entry.reason)
        if isinstance(entry, LostDevice):
            self.on_lost_device(entry.reason.removeprefix(LOST))

    def _as_reported(self, findings: list[Finding]) -> list[Finding]:
        """The findings as the report has them, with their repeats counted."""
        keys = set(map(identity, findings))
        return [known for known in self.report.findings if identity(known) in keys]

    def _save(self, *, page: bool | None = None) -> None:
        with self._lock:
            if self.files is not None:
                report = accounting.so_far(self.report, self.settings) if self.is_open else self.report
                if self.may_go_on and report.verdict == "pass":
                    report = replace(report, _unfinished=_GOING_ON)
                if failure := self.files.save(report, page=page):
                    self._list(failure)


def _interruption(cause: BaseException | None) -> str:
    if cause is None or isinstance(cause, GeneratorExit):
        return "the run was interrupted before its end"
    return f"the run was interrupted by {describe(cause).removesuffix(': ')}"
