"""Collects what a run's records need from its start, its first batches and its evaluations."""

from collections.abc import Callable
from typing import Any

from trainguard.checks.monitor import DONE, Evaluation, Monitor
from trainguard.checks.saved.facts import Inference, Reloaded
from trainguard.core.facts.batch import Batch
from trainguard.inspection.setup import TrainingObjects
from trainguard.records.capture import SECTIONS
from trainguard.records.collected import HELD_OUT_EXAMPLES, TRAINING_ROWS, Collected
from trainguard.records.data import datasets_of
from trainguard.records.history import until
from trainguard.records.rows import cut_rows, without_data
from trainguard.records.sample import RowSample
from trainguard.records.weights import read_weights

_SAMPLED_BATCHES = 16


class CollectingMonitor(Monitor):
    """Only on the rank that has the run's folder."""

    facts = (Reloaded, Inference)

    def prepare(self) -> None:
        self._folder = self.reporter.folder if self.live and self.run.accelerator.is_main_process else None
        self._seen = seen = Collected(self.setup.model, self.setup.tokenizer and self.setup.tokenizer.source)
        seen.is_mixed = self.run.accelerator.mixed_precision != "no"  # Its state may be reset before a loop's end.
        seen.generates, seen.report = self.setup.generates, self.reporter.report._data
        seen.keeps_rows = self.reporter.settings.record_examples
        self._sections = [name for name in SECTIONS if name != "examples" or seen.keeps_rows]
        self._batches = 0
        self._sample: RowSample | None = None

    def start(self) -> None:
        if self._folder is not None:
            self._seen.start_weights = read_weights(self.run.model)
            self._read("run", self._seen.run_info)
            self._read("data", self._seen.data)
            if self.trainer is not None and (step := self.trainer.state.global_step) and self.reporter.saver.files:
                self._seen.is_resumed = True
                self._seen.earlier = until(self.reporter.saver.files.whole._data, step)

    def batch(self, inputs: Any, batch: Batch) -> Any:
        if self._folder is None:
            return DONE
        self._batches += 1
        if self._batches == 1:
            dry_run = self.run.dry_run
            self._seen.rows = cut_rows(batch, dry_run.model, self.setup.model, on_host=dry_run.on_host)
            if any(each.kind == "token type" for each in self.run.bounds.candidates(batch)):
                self._seen.rows.inputs.pop("token_type_ids", None)
            if not self._seen.keeps_rows:
                self._seen.rows = without_data(self._seen.rows, self.setup.model)
        self._seen.training.add(batch, self.setup.model)
        return DONE if self._batches == _SAMPLED_BATCHES or self._seen.training.seen >= TRAINING_ROWS else None

    def evaluation_start(self, evaluation: Evaluation) -> None:
        """The rows are from the first evaluation. If that had few, a later one that has more replaces them."""
        self._sample = None
        if self._folder is not None and self._seen.held_out.seen < HELD_OUT_EXAMPLES and evaluation.is_held_out:
            datasets = datasets_of(self.run)
            if evaluation.name not in datasets or datasets[evaluation.name] is not datasets.get("train"):
                self._sample = RowSample(HELD_OUT_EXAMPLES)

    def evaluation_batch(self, batch: Batch) -> Any:
        return DONE if self._sample is None else self._sample.add(batch, self.setup.model)

    def evaluation_end(self, evaluation: Evaluation) -> None:
        sample, self._sample = self._sample, None
        if sample is not None and sample.seen > self._seen.held_out.seen:
            self._seen.held_out, self._seen.evaluation = sample, evaluation.name
            self._read("data", self._seen.data)

    def _read(self, section: str, read: Callable[[TrainingObjects], Any]) -> None:
        """Before the run can change it. A section that cannot be read must not cost the rest of the record."""
        if section in self._sections:
            try:
                read(self.run)
            except Exception as error:
                self._sections.remove(section)
                self.reporter.failed(error, "record")
