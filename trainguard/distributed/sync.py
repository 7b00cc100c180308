"""Stops a run: all ranks agree on their findings and raise together. With one rank it only raises.

Whether a collective takes place depends only on what all ranks share: a point that all reach, the outcome of an
earlier vote, or `Ranks.all_arrive`. A rank that cannot keep to that hangs up, and every guard goes on alone.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from types import TracebackType
from typing import Any, NoReturn

from trainguard.checks.ranks.facts import Stall
from trainguard.core.findings import Coverage, Finding, Report, TrainGuardError, skip
from trainguard.distributed import lost_checks
from trainguard.distributed.group import TRAINING, Ranks
from trainguard.distributed.links import Disconnected
from trainguard.distributed.relay import FindingRelay
from trainguard.distributed.shared_settings import compare_settings
from trainguard.engine.log import log_finding
from trainguard.engine.reporter import Reporter
from trainguard.render.text import describe

# What a vote leads to: nothing, a sum of the counts of what was checked, or an exchange of findings.
_QUIET, _SUM, _EXCHANGE = range(3)

Vote = Callable[[list[int]], list[int]]


@dataclass
class StepFlags:
    """What a rank says of a step in its vote. All hear whether any rank said so."""

    traced: int = False
    """A batch's pass is traced, so all vote again after each pass."""
    shared_rows: int = False
    """Only rank 0 knows the rows of the batches."""
    unclipped: int = False
    """The gradients are sharded and may have no common norm, so all vote again before the update."""
    targets: int = True
    """The batches so far may have had a target."""


class RankSync:
    def __init__(self, reporter: Reporter, ranks: Ranks) -> None:
        self.ranks, self._reporter = ranks, reporter
        self.local_flags = StepFlags()
        self.reduced_flags: StepFlags | None = None
        """The outcome of this step's vote, if there was one."""
        self._shared_coverage = astuple(reporter.report.coverage)
        self._relay: FindingRelay | None = None
        self._trains = self._greeted = self._told = False
        self._absence_known = False
        """Whether there is no more to say about ranks without a guard: all have one, or the user has been told."""

    @property
    def store(self) -> Any | None:
        """A part of the store that belongs to this run, once all ranks have joined it."""
        return None if (connection := self.ranks.connection) is None else connection.store

    def open(self, occasion: str = TRAINING, moment: int = 0) -> None:
        """A loop begins, on all ranks that give the same occasion and moment."""
        self._reporter.open()
        self._trains = occasion == TRAINING
        if self.ranks.size > 1 and not self.ranks.connected:
            self._relay, self._greeted, self._told = None, False, False
            self.ranks.join(occasion, moment)
            self.may_vote()
        elif self._relay is not None:
            self._open_relay(self._relay)

    def close(self, *, ended: bool) -> None:
        if self.ranks.size > 1:
            if ended:
                self.look_for_unguarded()
            self.ranks.stop_joining()
            if self._trains and not self._greeted:
                lost_checks.without_others(self._reporter)
            if not (ended and self._greeted):
                self.ranks.hang_up()
        if self._relay is not None:
            self._relay.close(ended=ended)
        self._reporter.close(ended=ended)

    def look_for_unguarded(self) -> None:
        """Call it when the run's own collectives so far are complete."""
        if not self._absence_known and self.ranks.some_are_unguarded():
            self._absence_known = True
            lost_checks.with_unguarded_ranks(self._reporter, self.ranks.rank, self.ranks.size)
            self._tell_alone()

    def may_vote(self, *, rare: bool = False) -> bool:
        """Call it at a point that all ranks reach. A `rare` vote may go through the store."""
        ranks = self.ranks
        if ranks.size == 1:
            return True
        if not ranks.take_turn() or (connection := ranks.connection) is None:
            if (error := ranks.joining_error) is not None:
                self._go_on_alone(f"the ranks could not join ({describe(error)})")
            return False
        if not self._greeted:
            self._greeted = self._absence_known = True
            with self.communicating():
                self._greet(connection.failed_rank, connection.no_side_group)
        if connection.tree.hung_up:
            self._go_on_alone("the ranks have lost touch")
            return False
        return rare or connection.no_side_group is None

    def sync_and_raise(self, *, final: bool = False, rare: bool = False) -> None:
        """At a point that all ranks reach: every rank raises, or none."""
        if self.may_vote(rare=rare or final):
            with self.communicating():
                self._vote_and_raise([], None, final=final)
                if final:
                    self.ranks.keep_store_for_others()
        else:
            self.share()

    def vote_on_step(self, digests: list[int], cause: BaseException | None) -> list[int]:
        """After `may_vote`, within `communicating`. Sets `reduced_flags`, and returns the maximum of each digest."""
        flags = list(vars(self.local_flags).values())
        self.local_flags.targets = True
        outcome = self._vote_and_raise([*flags, *digests], cause)
        self.reduced_flags = StepFlags(*outcome[: len(flags)])
        return outcome[len(flags) :]

    def vote_before_update(self, *, nonfinite: bool = False) -> bool:
        """Whether any rank's gradients are not finite. Only a step's first call votes, and only if a rank has asked."""
        if self.reduced_flags is not None and self.reduced_flags.unclipped:
            self.reduced_flags.unclipped = False
            with self.communicating():
                return bool(self.ranks.vote([nonfinite])[0])
        return nonfinite

    def scatter(self, shares: list[Any]) -> Any:
        """A collective, within `communicating`: this rank's entry in rank 0's list."""
        return self.ranks.exchange(shares if self.ranks.rank == 0 else None)[0][self.ranks.rank]

    def gather(self, occasion: str, value: Any) -> list[Any] | None:
        """Every rank's value, if all come to the occasion. It is not for every step."""
        if self.ranks.size == 1 or self.ranks.all_arrive(occasion):
            with self.communicating():
                return self.ranks.exchange(value)
        return None

    def agree(self, occasion: str, propose: Callable[[], Any]) -> list[Any] | None:
        """Before collectives of the run's own: either all ranks get every rank's proposal, or none does.

        `propose` is called once all have come, so it may take longer than they would wait for that.
        """
        if self.ranks.size == 1:
            return [propose()]
        proposals = None
        if self.ranks.all_arrive(occasion):
            with self.communicating():
                proposals = self.ranks.exchange(propose())
        return proposals if proposals is not None and self.ranks.all_arrive(f"{occasion} agreed") else None

    @contextmanager
    def meeting(self, occasion: str) -> Iterator[Vote | None]:
        """For a point that some ranks may not reach. Gives a way to vote if all do, and then they raise together."""
        if not self.ranks.all_arrive(occasion):
            yield None
            return

        def vote(values: list[int]) -> list[int]:
            with self.communicating():
                return self.ranks.vote(values)
            return values

        try:
            yield vote
        except BaseException:
            self.ranks.hang_up()
            raise
        self.sync_and_raise(rare=True)

    @contextmanager
    def communicating(self) -> Iterator[None]:
        """Goes around collectives. If they fail, another rank's diagnosis is raised, or else the run goes on."""
        try:
            yield
        except TrainGuardError:
            raise
        except Exception as error:
            self.ranks.hang_up()
            if not isinstance(error, Disconnected):
                self._reporter.failed(error, "ranks")
            self.raise_without_sync(error)
            self._go_on_alone(f"the ranks have lost touch ({error})")

    def share(self, cause: BaseException | None = None) -> None:
        """Where no vote will follow, this does what it can in its place."""
        if self._reporter.pending.new or self._reporter.pending.fatal:
            self.raise_without_sync(cause)
            self._reporter.flush()

    def raise_without_sync(self, cause: BaseException | None = None) -> None:
        """Raise for any error of this rank or posted by another, although the others may be in some collective."""
        reporter = self._reporter
        if self._relay is None:
            self._tell_alone()
        else:
            own, reporter.unsent.findings = reporter.unsent.findings, []
            errors = self._relay.conclude(own)
            if self.ranks.rank != 0:
                reporter.pending.adopt(errors)
        if reporter.pending.fatal:
            self.ranks.hang_up()
            self._raise(cause)

    def _vote_and_raise(self, values: list[int], cause: BaseException | None, *, final: bool = False) -> list[int]:
        reporter = self._reporter
        unsent = final and (reporter.unsent.findings or reporter.unsent.skipped)
        wish = _EXCHANGE if reporter.pending.new or reporter.pending.fatal or unsent else _SUM if final else _QUIET
        decision, *outcome = self.ranks.vote([wish, *values])
        if decision == _QUIET:
            return outcome
        if self.ranks.size > 1:
            self._sum_coverage()
            if decision == _EXCHANGE:
                self._exchange_findings()
        reporter.flush()
        # The launcher kills rank 0 as soon as another rank exits, so this also waits until it has printed.
        if decision == _EXCHANGE and self.ranks.vote([bool(reporter.pending.fatal)])[0]:
            self.ranks.keep_store_for_others()
            if reporter.pending.fatal:
                self._raise(cause)
            self.raise_without_sync(cause)  # The error was posted to rank 0 during the vote.
        return outcome

    def _greet(self, failed_rank: int | None, no_side_group: str | None) -> None:
        """The first turn at which all ranks have joined."""
        if failed_rank is not None:
            self.ranks.hang_up()
            self._go_on_alone(f"trainguard itself failed as it was set up on rank {failed_rank}")
            return
        self._relay = FindingRelay(self.ranks, self.store, self._reporter)
        self._open_relay(self._relay)
        compare_settings(self._reporter, self.ranks)
        if no_side_group is not None:
            lost_checks.without_side_group(self._reporter, no_side_group)

    def _open_relay(self, relay: FindingRelay) -> None:
        relay.open()
        if self._reporter.wants(Stall):
            relay.watch_for_stalls(self._warn_of_stall)
            self._reporter.checked(Stall)

    def _go_on_alone(self, trouble: str) -> None:
        if not self._told:
            self._told = True
            lost_checks.after_own_trouble(self._reporter, trouble)

    def _tell_alone(self) -> None:
        """Nothing reaches rank 0, so each rank prints its own findings."""
        for finding in self._reporter.pending.new if self.ranks.rank else ():
            log_finding(finding)
        self._reporter.flush()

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
                reporter.pending.receive(other.findings)
                for entry in other.skipped:
                    skip(reporter.report, entry.rule, entry.reason, incomplete=entry in other._causes)
        reporter.unsent = Report()

    def _raise(self, cause: BaseException | None) -> NoReturn:
        error = self._reporter.take_error(cause)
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
