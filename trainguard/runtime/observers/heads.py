"""Counts attention heads against the tensor-parallel size, once."""

from trainguard.compat.models import unwrapped
from trainguard.compat.tensor_parallel import planned_size
from trainguard.facts.operators import Heads
from trainguard.observe.heads import read_heads
from trainguard.runtime.observers.base import Observer


class HeadCounts(Observer):
    facts = (Heads,)

    def start(self) -> None:
        model = unwrapped(self.run.model)
        for heads in read_heads(model, planned_size(model, getattr(self.run.trainer, "args", self.run.accelerator))):
            self.guard.feed(heads)

    preflight = start
