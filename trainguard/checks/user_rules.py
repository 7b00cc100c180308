"""Runs custom rules at the start and before each update. The guard runs them on each batch."""

from trainguard.checks.monitor import Monitor
from trainguard.core.facts.batch import Batch
from trainguard.core.facts.moments import AtStart, AtStep


class UserRuleMonitor(Monitor):
    facts = (AtStart, AtStep)
    live_only_facts = {AtStep: "it needs real training steps"}
    _latest: Batch | None = None

    def preflight(self) -> None:
        self.start()

    def start(self) -> None:
        self.emit(AtStart())

    def forward(self, batch: Batch) -> None:
        self._latest = batch

    def before_update(self) -> None:
        batch, self._latest = self._latest, None
        self.emit(AtStep(batch and batch.values, self.reporter.step, "train", batch.rows if batch else ()))
