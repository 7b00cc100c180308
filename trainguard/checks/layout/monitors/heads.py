"""Reads the model's attention head counts before the first batch."""

from trainguard.checks.layout.facts.heads import Heads
from trainguard.checks.layout.readers.heads import read_heads
from trainguard.checks.monitor import Monitor
from trainguard.compat.torch_.tensor_parallel import planned_size


class HeadMonitor(Monitor):
    facts = (Heads,)

    def start(self) -> None:
        model = self.run.dry_run.model
        for heads in read_heads(model, planned_size(model, getattr(self.trainer, "args", self.run.accelerator))):
            self.emit(heads)

    preflight = start
