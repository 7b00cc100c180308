"""The layout checks that concern a whole run and not one batch."""

from typing import Any

from trainguard.compat.tensor_parallel import planned_size
from trainguard.facts.collectives import StridedBuffer
from trainguard.facts.operators import Heads
from trainguard.observe.heads import read_heads
from trainguard.runtime.collectives import CollectiveWatch
from trainguard.runtime.guard import Guard


def check_heads(guard: Guard, trainer: Any) -> None:
    if guard.judge.wants(Heads):
        with guard.contained("heads-not-divisible"):
            for heads in read_heads(trainer.model, planned_size(trainer)):
                guard.feed(heads)


def watch_collectives(guard: Guard) -> CollectiveWatch | None:
    """The installed watch, if there are other ranks. They may be inside the collective, so a fault is not voted on."""

    def emit(fact: Any) -> None:
        guard.feed(fact)
        if isinstance(fact, StridedBuffer) and guard.ledger.doomed:
            guard.ledger.abandon(None)

    if guard.ledger.ranks.size == 1 or not guard.judge.wants(StridedBuffer):
        return None
    watch = CollectiveWatch(emit, guard.ledger.ranks.store)
    with guard.contained("noncontiguous-collective"):
        watch.install()
    return watch
