"""The slots of the per-step vote in which the ranks are compared.

The vote keeps the maximum of each slot, so a digest and its negative show whether all ranks agree. Every rank fills
every slot, with `ABSTAIN` if its rule is off or has failed. The ranks exchange details only when the vote, whose result
they all share, shows a difference, so no rank can be left waiting.
"""

from collections.abc import Callable
from itertools import compress
from typing import Any

from trainguard.checks.ranks.facts import SharedBatch
from trainguard.compat import parallelism
from trainguard.core.facts.batch import Batch
from trainguard.distributed.checksums import batch_digest
from trainguard.distributed.invariants import RankInvariant, SameDataset, SamePlan, SameWeights
from trainguard.distributed.sync import RankSync
from trainguard.engine.reporter import Reporter
from trainguard.inspection.setup import TrainingObjects

ABSTAIN = -(2**63)
OPENING_STEPS = 32
"""For how many steps batches are compared. A loader that is not split is not split from the start."""

_INVARIANTS: tuple[type[RankInvariant], ...] = (SamePlan, SameDataset, SameWeights)
_BATCH_SLOTS = 4
SLOTS = 2 * len(_INVARIANTS) + _BATCH_SLOTS
_MAX_RANKS = 1 << 24


class ConsistencyVote:
    """For runs of several ranks."""

    def __init__(self, reporter: Reporter, sync: RankSync) -> None:
        self._reporter, self._sync, self._ranks = reporter, sync, sync.ranks
        self.invariants: dict[type[RankInvariant], Any] = {}
        self._turn, self.epoch, self._rows = -1, 0, 0
        self._peers: int | None = None

    def start(self, run: TrainingObjects) -> None:
        reporter = self._reporter
        for kind in _INVARIANTS:
            if reporter.wants(*kind.facts):
                self.invariants[kind] = self._safely(kind, kind, reporter, run)
        if reporter.wants(SharedBatch):
            with reporter.catch_internal(SharedBatch):
                ddp = parallelism.ddp_around(run.model, run.accelerator)
                self._peers = parallelism.batch_peers(run.model, run.accelerator, ddp)
                if self._peers is None:
                    reporter.skip("it is unknown which ranks should share a batch", SharedBatch)

    def digests(self, batch: Batch | None) -> list[int]:
        """`SLOTS` values. `batch` is the first of the step."""
        if self._reporter.split != "train":
            return [ABSTAIN] * SLOTS
        self._turn += 1
        slots: list[int] = []
        for kind in _INVARIANTS:
            invariant = self.invariants.get(kind)
            digest = invariant and self._safely(kind, invariant.digest, self._turn)
            slots += (ABSTAIN, ABSTAIN) if digest is None else (digest, -digest)
        return slots + self._batch_slots(batch)

    def act_on(self, outcome: list[int]) -> None:
        """If the ranks disagree, this is a collective, after which all of them raise or none does."""
        if outcome[-1] != ABSTAIN:
            self._report_shared_batch(*outcome[-_BATCH_SLOTS:])
        disputed = list(compress(_INVARIANTS, map(_differ, outcome[::2], outcome[1::2])))
        for kind in disputed:
            invariant = self.invariants.get(kind)
            everyone = self._ranks.exchange(invariant and self._safely(kind, invariant.details))
            details = {rank: each for rank, each in enumerate(everyone) if each is not None}
            if invariant is not None and self._ranks.rank in details:
                facts = self._safely(kind, invariant.conclude, details) or ()
                for fact in facts if self._ranks.rank == min(details) else ():
                    self._reporter.emit(fact)
        if disputed:
            self._sync.sync_and_raise()

    def _batch_slots(self, batch: Batch | None) -> list[int]:
        """The rank's index fills the low bits, so the maximum gives the first and last rank with the largest digest."""
        if self._peers is not None and self._turn < OPENING_STEPS and batch is not None and batch.columns:
            with self._reporter.catch_internal(SharedBatch):
                shape = next(iter(batch.columns.values())).shape
                self._rows = len(batch.rows) or (shape[0] if shape else 1)
                if (digest := batch_digest(batch)) is not None:
                    self._reporter.checked(SharedBatch)
                    index, base = self._ranks.rank // self._peers, digest * _MAX_RANKS
                    return [base + index, base + _MAX_RANKS - 1 - index, -digest, -self._ranks.rank]
                self._reporter.skip("the batches are on a device before they can be compared", SharedBatch)
        return [ABSTAIN] * _BATCH_SLOTS

    def _report_shared_batch(self, upper: int, lower: int, negated_smallest: int, reporting_rank: int) -> None:
        if self._ranks.rank != -reporting_rank or self._peers is None:
            return
        digest, last = divmod(upper, _MAX_RANKS)
        first = _MAX_RANKS - 1 - lower % _MAX_RANKS
        if first != last:
            indices = range(first, last + 1) if digest == -negated_smallest else (first, last)
            ranks = tuple(index * self._peers for index in indices)
            self._reporter.emit(SharedBatch(self.epoch, self._turn, digest, self._rows, ranks))

    def _safely(self, kind: type[RankInvariant], call: Callable[..., Any], *args: Any) -> Any | None:
        """If an invariant fails on this rank, the rank abstains from it for the rest of the run."""
        try:
            return call(*args)
        except Exception as error:
            self.invariants.pop(kind, None)
            self._reporter.failed(error, *kind.facts)
            return None


def _differ(largest: int, negated_smallest: int) -> bool:
    return largest != ABSTAIN and largest != -negated_smallest
