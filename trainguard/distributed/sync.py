"""Stops a run: all ranks agree on their findings and raise together. With one rank it only raises."""

import sys
from dataclasses import astuple, replace
from types import TracebackType
from typing import NoReturn

from trainguard.distributed.group import Ranks
from trainguard.distributed.relay import FindingRelay
from trainguard.engine.reporter import Reporter
from trainguard.facts.ranks import Stall
from trainguard.findings import Coverage, Finding, Report, TrainGuardError, skip

# What a vote leads to: nothing, a sum of the counts of what was checked, or an exchange of findings.
_QUIET, _SUM, _EXCHANGE = range(3)


class RankSync:
    def __init__(self, reporter: Reporter, ranks: Ranks) -> None:
        self.ranks, self._reporter = ranks, reporter
        self._shared_coverage = astuple(reporter.report.coverage)
        self._relay = FindingRelay(ranks, reporter) if ranks.size > 1 else None

    def sync_and_raise(self, *values: int, cause: BaseException | None = None, final: bool = False) -> list[int]:
        """A collective: every rank raises, or none. Returns the largest of each of `values` over the ranks."""
        reporter = self._reporter
        unsent = final and (reporter.unsent.findings or reporter.unsent.skipped)
        wish = _EXCHANGE if reporter.new or reporter.fatal or unsent else _SUM if final else _QUIET
        try:
            decision, *outcome = self.ranks.vote([wish, *values])
            if decision == _QUIET:
                return outcome
            if self.ranks.size > 1:
                self._sum_coverage()
                if decision == _EXCHANGE:
                    self._exchange_findings()
            reporter.flush()
            if reporter.fatal:
                self.ranks.vote([0])  # The launcher kills rank 0 as soon as another rank exits.
        except RuntimeError as error:
            if self.ranks.size > 1:
                self.raise_without_sync(error)  # A collective fails when another rank has stopped, and said why.
            raise
        if reporter.fatal:
            self._raise(cause)
        return outcome

    def raise_without_sync(self, cause: BaseException | None = None) -> None:
        """Raise for any error of this rank or posted by another, although the others may be in some collective."""
        reporter = self._reporter
        if self._relay is None:
            reporter.flush()
        else:
            own, reporter.unsent.findings = reporter.unsent.findings, []
            errors = self._relay.conclude(own)
            if self.ranks.rank != 0:
                reporter.adopt(errors)
        if reporter.fatal:
            self._raise(cause)

    def open(self) -> None:
        self._reporter.open()
        if self._relay is not None:
            self._relay.open()
            if self._reporter.wants(Stall):
                self._relay.watch_for_stalls(self._warn_of_stall)

    def close(self, *, ended: bool) -> None:
        if self._relay is not None:
            self._relay.close(ended=ended)
        self._reporter.close(ended=ended)

    def _warn_of_stall(self, stall: Stall) -> None:
        """Called in the watchdog's thread. A slow rank may yet arrive, so no setting turns this into an error."""
        reporter = self._reporter
        findings = [result for result in reporter.rules.judge(stall, reporter.setup) if isinstance(result, Finding)]
        warnings = [replace(f, severity="warning") if f.severity == "error" else f for f in findings]
        if self._relay is not None:
            self._relay.warn([replace(finding, step=reporter.step, split=reporter.split) for finding in warnings])

    def _sum_coverage(self) -> None:
        shared, coverage = self._shared_coverage, self._reporter.report.coverage
        own = [now - then for now, then in zip(astuple(coverage), shared, strict=True)]
        self._shared_coverage = tuple(map(sum, zip(shared, self.ranks.total(own), strict=True)))
        vars(coverage).update(vars(Coverage(*self._shared_coverage)))

    def _exchange_findings(self) -> None:
        reporter = self._reporter
        for rank, other in enumerate(self.ranks.exchange(reporter.unsent)):
            if rank != self.ranks.rank:
                reporter.receive(other.findings)
                for entry in other.skipped:
                    skip(reporter.report, entry.rule, entry.reason, incomplete=other._incomplete)
        reporter.unsent = Report()

    def _raise(self, cause: BaseException | None) -> NoReturn:
        error = self._reporter.take_error()
        if self.ranks.size > 1:
            _exit_without_traceback(error)
        raise error from cause


def _exit_without_traceback(error: TrainGuardError) -> None:
    """Its diagnosis has been printed once; if nobody catches it, no rank is to print it again."""
    usual = sys.excepthook

    def hook(kind: type[BaseException], value: BaseException, traceback: TracebackType | None) -> None:
        if value is not error:
            usual(kind, value, traceback)

    sys.excepthook = hook
