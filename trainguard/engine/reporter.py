"""Has the rules judge facts, and passes the results on to the report, the log and the saved files."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainguard.core.facts.setup import Setup
from trainguard.core.findings import (
    UNFINISHED,
    Finding,
    LiveOnly,
    NotApplicable,
    Report,
    Skipped,
    TrainGuardError,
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
from trainguard.engine.pending import PendingFindings
from trainguard.engine.report_files import ReportFiles
from trainguard.engine.rule_set import RuleSet
from trainguard.engine.saver import NOT_ENDED, ReportSaver
from trainguard.render.text import describe, error_for

_NONE: frozenset[str] = frozenset()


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
        self.report._data.has_selection = bool(settings.unselected)
        self.pending = PendingFindings(self.report, raises=live and settings.on_error == "raise")
        self.saver = ReportSaver(self.report, settings, files)
        self.setup = Setup()
        self.step: int | None = None
        self.split: str | None = None
        self.unsent = Report()
        """What has not been sent to the other ranks."""
        self.rank: int | None = None
        """Set in a run of several ranks."""
        self._on_finding = on_finding
        self.on_lost_device: Callable[[str], Any] = str

    @property
    def folder(self) -> Path | None:
        """The run's folder, on rank 0 of a live run."""
        return None if self.saver.files is None else self.saver.files.folder

    def set_job(self, setup: Setup) -> None:
        """The model, tokenizer and arguments are known, so the rules' `needs` apply."""
        self.setup = setup
        self.add(self.rules.apply_prerequisites(setup))

    def start_monitoring(self) -> None:
        """Every kind of fact is observed from now on, so the rules' `otherwise` applies."""
        self.report._accounts.monitored = True

    def set_options(self, **changes: Any) -> None:
        """Update the `CheckOptions`, which a check passes on to its later reporters with the settings."""
        self.settings = replace(self.settings, options=replace(self.settings.options, **changes))

    @contextmanager
    def at(self, step: int | None, split: str | None) -> Iterator[None]:
        """Findings in the block get this step and split."""
        outer, self.step, self.split = (self.step, self.split), step, split
        try:
            yield
        finally:
            self.step, self.split = outer

    def emit(self, fact: Any, split: str | None = None) -> None:
        """Judge a fact, or list a `Skipped` or an `InternalError`."""
        idle: Any = ()
        if results := self.rules.judge(fact, self.setup):
            self.add(results, split)
            idle = [result.rule for result in results if isinstance(result, Skipped)]
        self.report._accounts.judged |= self.rules.by_fact.get(type(fact), _NONE).difference(idle)

    def emit_and_get_findings(self, fact: Any) -> list[Finding]:
        """Like `emit`. Returns the findings that the fact has added to the report, without repeats of earlier ones."""
        known = len(self.report.findings)
        self.emit(fact)
        return self.report.findings[known:]

    def add(self, results: Iterable[Finding | Skipped], split: str | None = None) -> None:
        for result in results:
            if not isinstance(result, Finding):
                self._add_status(result)
            elif self.rules.is_repeat(result):
                continue
            elif isinstance(result, Withdrawal):
                self.pending.withdraw(result)
            elif not self._is_symptom(result):
                ranks = result.ranks or (() if self.rank is None else (self.rank,))
                step, where = result.step or self.step, result.split or split or self.split
                finding = replace(result, step=step, split=where, ranks=ranks, location=self._location(result))
                if self._silences(finding):
                    continue
                self.pending.receive([finding])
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
        judged, rules = self.report._accounts.judged, self.rules
        for part in parts:
            if not isinstance(part, str):
                judged |= rules.by_fact.get(part, _NONE) - self.settings.ignore
            elif part not in self.settings.ignore and part not in rules.unmet:
                judged.add(part)

    def not_applicable(self, reason: str, *parts: str | type) -> None:
        self.add(NotApplicable(rule, reason) for rule in self._names(parts))

    def has_error(self, *rules: str) -> bool:
        return any(finding.rule in rules and finding.severity == "error" for finding in self.report.findings)

    def would_stop(self, fact: Any) -> bool:
        results = self.rules.judge(fact, self.setup)
        return self.settings.on_error == "raise" and any(getattr(r, "severity", None) == "error" for r in results)

    @contextmanager
    def catch_internal(self, *parts: str | type) -> Iterator[None]:
        """A bug in trainguard becomes a `skipped` entry for these families, or for the rules of these facts."""
        try:
            yield
        except TrainGuardError:
            raise
        except Exception as error:
            self.failed(error, *parts)

    def failed(self, error: Exception, *parts: str | type) -> None:
        self.add(internal_error(name, error) for name in dict.fromkeys(self._names(parts)))

    def flush(self) -> None:
        """Save and log what is new."""
        if new := self.pending.take_new():
            self._save(self.saver.save)
        for finding in new if self.live and not self.rank else ():
            # In a single process the exception itself is the message.
            if not (self.pending.raises and finding.severity == "error" and self.rank is None):
                log_finding(finding)
            try:
                if self._on_finding is not None:
                    self._on_finding(finding)
            except Exception as error:
                self._add_status(InternalError("on_finding", f"it raised {error!r}"))

    def take_error(self, cause: BaseException | None = None) -> TrainGuardError:
        """The exception for the fatal findings. `cause` is the exception that the run itself raised, if any."""
        error = error_for(fatal := self.pending.take_fatal())
        only_explains = all(getattr(self.rules.on.get(each.rule), "explains_exception", False) for each in fatal)
        return also_like(error, cause) if only_explains and cause is not None else error

    def open(self) -> None:
        set_ended(self.report, False, NOT_ENDED if self.live else UNFINISHED)
        accounting.reopen(self.report)
        self.saver.is_open, self.report._data.job = True, self.setup.job
        self._save(self.saver.save_between_loops, page=False)

    def save_progress(self, *, page: bool = False) -> None:
        """Call it when `saver.due` has come, and before a checkpoint is written."""
        self._save(self.saver.save_progress, page=page)

    def close(self, *, ended: bool, cause: BaseException | None = None) -> None:
        """Without a `cause`, the exception that is being handled counts as one."""
        set_ended(self.report, ended, _interruption(cause or sys.exception()) if self.live else UNFINISHED)
        self.saver.is_open, self.report._data.job = False, self.setup.job
        accounting.settle(self.report, self.settings, live=self.live)
        self._save(self.saver.save_between_loops, page=True)

    def _names(self, parts: Iterable[str | type]) -> list[str]:
        return [name for part in parts for name in ([part] if isinstance(part, str) else self.rules.readers(part))]

    def _location(self, finding: Finding) -> str | None:
        """A finding about a training argument points at the line that sets it, if a config is being checked."""
        key = str(finding.evidence.get("key"))
        is_about_key = finding.location in (None, f"args.{key}")
        return self.settings.options.key_places.get(key, finding.location) if is_about_key else finding.location

    def _silences(self, finding: Finding) -> bool:
        """Whether the checked config silences it. It is then listed apart, once."""
        if (silence := next((each for each in self.settings.options.silences if each.covers(finding)), None)) is None:
            return False
        if all(identity(known) != identity(finding) for known, _ in self.report._silenced):
            self.report._silenced.append((finding, silence.by))
        return True

    def _is_symptom(self, finding: Finding) -> bool:
        causes = getattr(self.rules.on.get(finding.rule), "suppressed_by", ())
        return any(known.rule in causes for known in self.report.findings)

    def _add_status(self, entry: Skipped) -> None:
        if accounting.add_status(self.report, entry):
            incomplete = isinstance(entry, InternalError)
            skip(self.unsent, entry.rule, entry.reason, incomplete=incomplete)
            is_first = sum(known.reason == entry.reason for known in self.report.skipped) == 1
            if incomplete and is_first and not isinstance(entry, LostDevice):
                logger.warning("trainguard skipped %s: %s", entry.rule, entry.reason)
        if isinstance(entry, LostDevice):
            self.on_lost_device(entry.reason.removeprefix(LOST))

    def _save(self, save: Callable[..., InternalError | None], **options: bool) -> None:
        with self.pending.lock:
            if failure := save(**options):
                self._add_status(failure)


def _interruption(cause: BaseException | None) -> str:
    if cause is None or isinstance(cause, GeneratorExit):
        return "the run was interrupted before its end"
    return f"the run was interrupted by {describe(cause).removesuffix(': ')}"
