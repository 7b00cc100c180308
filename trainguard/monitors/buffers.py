"""Watches the tensors that the user's code hands to collectives."""

from typing import Any

from trainguard.distributed.strided_buffers import CollectiveWatch
from trainguard.facts.layout import StridedBuffer
from trainguard.monitors.base import Monitor


class CollectiveBuffers(Monitor):
    facts = (StridedBuffer,)
    _watch: CollectiveWatch | None = None

    def start(self) -> None:
        if self.guard.ledger.ranks.size > 1:
            self._watch = CollectiveWatch(self._emit, self.guard.ledger.ranks.store)
            self._watch.install()

    def close(self) -> None:
        if self._watch is not None:
            self._watch.remove()

    def _emit(self, fact: Any) -> None:
        """The other ranks may be inside the collective, so a fault is not voted on."""
        self.guard.feed(fact)
        if isinstance(fact, StridedBuffer) and self.guard.ledger.has_fatal_finding:
            self.guard.ledger.abandon(None)
