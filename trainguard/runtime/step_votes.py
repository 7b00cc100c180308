"""The votes in which all ranks take part during one training or evaluation step.

Under Trainer the vote follows Trainer's gather of the token count, where the ranks have just met. A hand-written loop
votes for each batch. If it is sharded and does not clip, the ranks share no gradient norm, so they vote again before
the update.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from trainguard.batches.collate import CollatedBatch
from trainguard.core.facts.batch import Batch
from trainguard.distributed.consistency import ConsistencyVote
from trainguard.distributed.sync import RankSync


class StepVotes:
    """The ranks vote once on a step's batches. If any rank traces one, all vote again after each forward pass."""

    def __init__(self, sync: RankSync, consistency: ConsistencyVote | None) -> None:
        self.sync, self._consistency = sync, consistency
        self.remaining_syncs = 0
        """How many more forward passes of this step are followed by a vote."""
        self.sync_is_pending = False
        """The current forward pass must be followed by a vote, even if it raises."""

    def vote_on_batches(
        self, batches: list[CollatedBatch], first: Batch | None, failure: BaseException | None, *, traced: bool
    ) -> None:
        sync, consistency = self.sync, self._consistency
        if consistency is None or not sync.may_vote():
            sync.share(failure)
            return
        with sync.communicating():
            sync.local_flags.traced = traced
            sync.local_flags.shared_rows = any(collated.shared_rows is not None for collated in batches)
            consistency.act_on(sync.vote_on_step(consistency.digests(first), failure))
            if sync.reduced_flags is not None and sync.reduced_flags.traced:
                self.remaining_syncs = len(batches)
                if sync.reduced_flags.shared_rows:
                    self._scatter_rows(batches)

    def schedule_sync(self) -> None:
        """Call it when a forward pass begins and `remaining_syncs` is not zero."""
        if not self.sync_is_pending:
            self.remaining_syncs, self.sync_is_pending = self.remaining_syncs - 1, True

    def run_pending_sync(self) -> None:
        """Call it only if `sync_is_pending`."""
        self.sync_is_pending = False
        self.sync.sync_and_raise()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """The block starts with no votes due. The step's own are due again after it."""
        outer = self.remaining_syncs, self.sync_is_pending, self.sync.reduced_flags
        self.remaining_syncs, self.sync_is_pending, self.sync.reduced_flags = 0, False, None
        try:
            yield
        finally:
            self.remaining_syncs, self.sync_is_pending, self.sync.reduced_flags = outer

    def _scatter_rows(self, batches: list[CollatedBatch]) -> None:
        """When rank 0 loads the data for all ranks, only it knows the row numbers that a finding would name."""
        size = self.sync.ranks.size
        local = self.sync.scatter([[collated.rows_of(rank, size) for collated in batches] for rank in range(size)])
        for collated, rows in zip(batches, local, strict=True):
            if collated.batch is not None:
                collated.batch.rows = rows
