"""Counts attention heads against the tensor-parallel size, once."""

from trainguard.compat.models import unwrapped
from trainguard.compat.torch_.tensor_parallel import planned_size
from trainguard.facts.layout import Heads
from trainguard.inspection.heads import read_heads
from trainguard.monitors.base import Monitor


class HeadCounts(Monitor):
    facts = (Heads,)

    def start(self) -> None:
        model = unwrapped(self.run.model)
        for heads in read_heads(model, planned_size(model, getattr(self.run.trainer, "args", self.run.accelerator))):
            self.guard.feed(heads)

    preflight = start
