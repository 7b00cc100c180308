"""What the monitors of training and of evaluation share."""

from dataclasses import dataclass, field, replace
from math import isfinite
from typing import Any
from weakref import WeakKeyDictionary

from trainguard.checks.monitor import Monitor
from trainguard.checks.results.facts.outcome import Ended, Measured
from trainguard.checks.results.monitors import progress
from trainguard.checks.results.monitors.evaluated import EvaluationSets
from trainguard.checks.results.readers.matching import Match, Matcher
from trainguard.checks.results.readers.outputs import OutputTap
from trainguard.checks.results.readers.readings import Readings
from trainguard.compat import models
from trainguard.compat.transformers_.losses import has_stock_loss, has_token_loss
from trainguard.core.results.counts import ClassCounts, Counts
from trainguard.core.results.log import Measurement, Results


@dataclass
class Shared:
    """It lasts as long as the Trainer, for evaluations outside `train`. Between runs it refers to no model."""

    match: Match = field(default_factory=Match)
    sets: EvaluationSets = field(default_factory=EvaluationSets)
    tap: OutputTap = field(default_factory=OutputTap)
    trains: bool = False
    loader: int = 0
    """The `id` of the prepared loader that a loop trains on."""


_shared: WeakKeyDictionary[Any, Shared] = WeakKeyDictionary()


class ResultMonitor(Monitor):
    facts = (Measured, Ended)
    live_only = "it needs real training steps"

    def prepare(self) -> None:
        trainer, setup, model = self.trainer, self.setup, self.run.dry_run.model
        self.shared = _shared.setdefault(self.reporter if trainer is None else trainer, Shared())
        is_library = setup.library_pass and has_stock_loss(trainer)
        readings = Readings(model, setup.model)
        self.matcher = Matcher(self.shared.match, readings, is_stock=setup.model.stock, is_library=is_library)
        is_stock = setup.model.stock and not setup.model.own_loss and setup.custom_loss is None
        self.has_token_loss = bool(is_stock and setup.model.vocabulary and has_token_loss(trainer))
        """Whether the Trainer's losses are a language model's cross-entropy, so that no pass need be watched."""
        self.on_xla = models.device_of(model).type == "xla"
        self.watches = not (self.has_token_loss or setup.generates or self.on_xla)

    @property
    def results(self) -> Results:
        data = self.reporter.report._data
        if data.results is None:
            data.results = Results()
        return data.results

    def stop_listening(self) -> None:
        """Custom loss code may compile its call of the model, and a change of the hooks would compile it again."""
        tap = self.shared.tap
        tap.listener = None
        if self.setup.custom_loss is None:
            tap.remove()
        if tap.bugs:
            raise tap.bugs.pop()

    def add(self, measurement: Measurement) -> None:
        results = self.results
        if self.shared.trains:
            results.step = max(results.step, measurement.step)
            if self.trainer is not None:
                progress.note_trainer(results, self.trainer)
        if self._ranks_candidates(measurement.counts):
            measurement = replace(measurement, counts=None, score=None)
        results.add(measurement)
        self.emit(Measured(results, measurement))

    def emit_end(self) -> None:
        losses = (point[1] for point in self.reporter.report._data.losses.points)
        self.emit(Ended(self.results, tuple(filter(isfinite, losses))))

    def close(self) -> None:
        self.shared.tap.remove()
        self.shared.tap.bugs.clear()
        self.shared.trains = False

    def _ranks_candidates(self, counts: Counts | None) -> bool:
        """Where one layer scores each candidate, and not each class, the right one may always come first."""
        if not isinstance(counts, ClassCounts) or not set(counts.targets) <= {0, counts.items}:
            return False
        reading = self.shared.match.reading
        is_binary = reading is not None and reading.form == "flags" and counts.task != "multi-label"
        return not is_binary and counts.task != "spans" and len(counts.targets) not in self.matcher.readings.widths
