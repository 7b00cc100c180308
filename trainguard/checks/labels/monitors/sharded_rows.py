"""Under sequence parallelism, finds out whether any rank has a target.

One rank's shard of a row may be all prompt, so no rank can decide alone that nothing is trained.
"""

from typing import Any

from trainguard.checks.labels.facts import NoTargetYet
from trainguard.checks.monitor import DONE, Monitor
from trainguard.compat.parallelism import sequence_ranks
from trainguard.core.facts.batch import Batch
from trainguard.inspection import supervision as read


class ShardedRowsMonitor(Monitor):
    facts = (NoTargetYet,)

    def prepare(self) -> None:
        self._no_target_yet = True

    def batch(self, inputs: Any, batch: Batch) -> Any:
        sharded = sequence_ranks(self.run.accelerator) > 1 or read.could_be_cut(batch)
        self._no_target_yet = self._no_target_yet and self.live and sharded and not read.has_target(batch)
        self.run.sync.local_flags.targets = not self._no_target_yet
        return None if self._no_target_yet else DONE

    def before_update(self) -> Any:
        sync = self.run.sync
        if self._no_target_yet and sync.ranks.size > 1:
            if sync.reduced_flags is None:
                self.skip(
                    "the rows are split across ranks, which could not all-reduce their flags in this step", NoTargetYet
                )
            self._no_target_yet = sync.reduced_flags is not None and not sync.reduced_flags.targets
        if not self._no_target_yet:
            return DONE
        self.emit(NoTargetYet(sync.ranks.size))
        return None
