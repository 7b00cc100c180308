"""Observes the launch, how the ranks compare, and the buffers that they exchange."""

from typing import Any

from trainguard.checks.layout.facts.buffers import StridedBuffer
from trainguard.checks.monitor import DONE, Monitor
from trainguard.checks.ranks.facts import ConfigMismatch, DoubleSplit, Drift, Launch, SharedBatch, Stall
from trainguard.compat.patcher import Patcher
from trainguard.core.facts.batch import Batch
from trainguard.distributed.invariants import SameWeights
from trainguard.distributed.strided_buffers import CollectiveWatch
from trainguard.inspection.launch import read_launch

_ONE_PROCESS = "the run has one process"


class LaunchMonitor(Monitor):
    facts = (Launch,)
    live_only = "the launch is known only in training"

    def start(self) -> None:
        self.emit(read_launch(self.run.accelerator, self.run.model, self.trainer))


class ConsistencyMonitor(Monitor):
    """Passes the run's events to the `ConsistencyVote`. A rank on which it is off abstains."""

    facts = (ConfigMismatch, DoubleSplit, Drift, SharedBatch, Stall)
    live_only_facts = dict.fromkeys((DoubleSplit, Drift, SharedBatch, Stall), "ranks are compared only in training")

    def start(self) -> None:
        if (vote := self.run.consistency) is not None:
            vote.start(self.run)
        else:
            self.reporter.not_applicable(_ONE_PROCESS, *self.facts)
        self._weights = vote and vote.invariants.get(SameWeights)

    def epoch(self) -> None:
        if self.run.consistency is not None:
            self.run.consistency.epoch += 1
        if self._weights:
            self._weights.watch_wrapper(self.patcher)

    def pause(self) -> None:
        self.patcher.undo()
        self.patcher = Patcher()

    def loss(self, loss: Any, batch: Batch) -> Any:
        return self._weights.backward() if self._weights else DONE

    def before_update(self) -> Any:
        return self._weights.update() if self._weights else DONE


class CollectiveMonitor(Monitor):
    """Watches the tensors that the user's code passes to collectives."""

    facts = (StridedBuffer,)
    live_only = "collectives are called only in training"

    def start(self) -> None:
        if (sync := self.run.sync).ranks.size > 1:
            CollectiveWatch(self._emit_now, lambda: sync.store).install(self.patcher)
            self.reporter.checked(StridedBuffer)
        else:
            self.reporter.not_applicable(_ONE_PROCESS, StridedBuffer)

    def _emit_now(self, fact: Any) -> None:
        """The other ranks may be inside the collective, so there is no vote before raising."""
        self.emit(fact)
        if isinstance(fact, StridedBuffer) and self.reporter.pending.fatal:
            self.run.sync.raise_without_sync()
