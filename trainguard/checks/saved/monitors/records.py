"""Keeps a record of the model at each checkpoint and at the end, for `verify`, `diff` and a continued run."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from trainguard.checks.monitor import DONE, Evaluation, Monitor
from trainguard.checks.saved.facts import Inference, Reloaded
from trainguard.checks.saved.monitors.later_evaluation import is_held_out
from trainguard.compat import models
from trainguard.compat.transformers_.checkpoint_files import step_of
from trainguard.compat.transformers_.saving import checkpoint_folder
from trainguard.compat.transformers_.trainer_patches import wrap_evaluation_loop
from trainguard.core.facts.batch import Batch
from trainguard.core.findings import Skipped
from trainguard.engine.errors import InternalError
from trainguard.inspection.setup import TrainingObjects
from trainguard.isolation.dry_run import NoResources, Unavailable
from trainguard.records.capture import SECTIONS, add_tokenizer, capture
from trainguard.records.collected import HELD_OUT_EXAMPLES, TRAINING_ROWS, Collected
from trainguard.records.data import datasets_of
from trainguard.records.evaluated import EvaluatedRow
from trainguard.records.history import until
from trainguard.records.model import state_digest
from trainguard.records.outputs import as_array
from trainguard.records.passes import OutputRecorder
from trainguard.records.record import CHECKPOINT_RECORDS, FINAL, Record, name_for, set_aside_final, write
from trainguard.records.rows import cut_rows, made_up_inputs
from trainguard.records.sample import RowSample
from trainguard.records.sections import ModelInfo
from trainguard.records.weights import have_same_values, read_weights

_SAMPLED_BATCHES = 16
_ALWAYS_RECORDED_EPOCHS = 3
_INTERVAL_PER_COST = 50
"""In a loop's later epochs, outputs are recorded only after this many times the duration of a record has passed."""
_KILLED = "the run was stopped while it wrote the record"
_TOO_OFTEN = "the loop's epochs are too short to run the model after each"
_WITHIN_EPOCH = "the loop saved it in the middle of an epoch, where the model is not run"


class RecordMonitor(Monitor):
    facts = (Reloaded, Inference)

    def prepare(self) -> None:
        self._folder = self.reporter.folder if self.live and self.run.accelerator.is_main_process else None
        self._updates, self._in_epoch = 0, False
        self._began, self._last = time.time(), cast("Record | None", None)
        self._seen = seen = Collected(self.setup.model, self.setup.tokenizer and self.setup.tokenizer.source)
        seen.is_mixed = self.run.accelerator.mixed_precision != "no"  # Its state may be reset before a loop's end.
        seen.generates, seen.report = self.setup.generates, self.reporter.report._data
        self._sections = [name for name in SECTIONS if name != "examples" or self.reporter.settings.record_examples]
        self._batches, self._has_evaluated = 0, False
        self._sample: RowSample | None = None
        self._written_examples: Any = None
        self._pauses, self._next_full = 0, 0.0
        self._outputs = OutputRecorder(self.run, self.run.dry_run, self.run.sync, self.setup.model)
        self._evaluated: EvaluatedRow | None = None
        self._joins_pass = self.live and self._folder is None and self._outputs.needs_all_ranks
        if models.device_of(self.run.dry_run.model).type == "xla":
            if self._folder is not None:
                self.emit(Skipped("record", "no record is kept on XLA, where reading on one rank may block the others"))
            self._folder, self._joins_pass = None, False

    def start(self) -> None:
        if self._folder is not None:
            self._seen.start_weights = read_weights(self.run.model)
            self._read("run", self._seen.run_info)
            self._read("data", self._seen.data)
            if self.trainer is not None and (step := self.trainer.state.global_step) and self.reporter.saver.files:
                self._seen.is_resumed = True
                self._seen.earlier = until(self.reporter.saver.files.whole._data, step)
        takes_hook = self._folder is not None and self.trainer is not None and self.run.traceable
        if takes_hook and self._outputs.needs_real_pass and not self.setup.model.encoder_decoder:
            self._evaluated = EvaluatedRow(self.run.model, lambda error: self.reporter.failed(error, *self.facts))
            wrap_evaluation_loop(self.patcher, self.trainer, self.contained(self._evaluated.around_evaluation))

    def epoch(self) -> None:
        """Training continues, so an existing final record no longer describes the final weights."""
        self._in_epoch = True
        if self._folder is not None:
            with suppress(OSError):
                set_aside_final(self._folder, self._last if self.trainer is None else None)

    def batch(self, inputs: Any, batch: Batch) -> Any:
        if self._folder is None:
            return DONE
        self._batches += 1
        if self._batches == 1:
            dry_run = self.run.dry_run
            self._seen.rows = cut_rows(batch, dry_run.model, self.setup.model, on_host=dry_run.on_host)
            if any(each.kind == "token type" for each in self.run.bounds.candidates(batch)):
                self._seen.rows.inputs.pop("token_type_ids", None)
        self._seen.training.add(batch, self.setup.model)
        return DONE if self._batches == _SAMPLED_BATCHES or self._seen.training.seen >= TRAINING_ROWS else None

    def evaluation_start(self, evaluation: Evaluation) -> None:
        """The rows are from the first evaluation. If that had few, a later one that has more replaces them."""
        self._sample = None
        if self._folder is not None and self._seen.held_out.seen < HELD_OUT_EXAMPLES and is_held_out(evaluation):
            datasets = datasets_of(self.run)
            if evaluation.name not in datasets or datasets[evaluation.name] is not datasets.get("train"):
                self._sample = RowSample(HELD_OUT_EXAMPLES)

    def evaluation_batch(self, batch: Batch) -> Any:
        return DONE if self._sample is None else self._sample.add(batch, self.setup.model)

    def evaluation_end(self, evaluation: Evaluation) -> None:
        sample, self._sample, self._has_evaluated = self._sample, None, True
        if sample is not None and sample.seen > self._seen.held_out.seen:
            self._seen.held_out, self._seen.evaluation = sample, evaluation.name
            self._read("data", self._seen.data)

    def after_update(self) -> Any:
        self._updates += 1
        if self._updates == 1:
            self._outputs.has_trained()
        return None if self.trainer is None else DONE

    def saved(self) -> None:
        if self._joins_pass:
            self._outputs.join()
        elif self._folder is not None:
            record = self._record()
            record.state = state_digest(checkpoint_folder(self.trainer))
            name = name_for(self.trainer.state.global_step)
            # A job is often killed soon after a checkpoint, and the dry runs take a while.
            assert record.tokens is not None
            _model_of(record).no_outputs = record.tokens.no_tokenizer = _KILLED
            self._write(name, record)
            self._write(name, self._completed(record, together=True))

    def loop_saved(self) -> None:
        """A loop may save in the middle of an epoch, or after it has loaded or averaged weights."""
        last = self._last
        if self._folder is None or (last and have_same_values(_model_of(last).weights, read_weights(self.run.model))):
            return
        if not self._in_epoch:
            self.end()
            return
        record = self._record()
        _model_of(record).no_outputs = _WITHIN_EPOCH
        if last is not None:
            record.tokens = last.tokens
        elif record.tokens is not None:
            with suppress(Unavailable):
                add_tokenizer(record.tokens, self.setup.tokenizer and self.setup.tokenizer.source, self._seen.rows)
        self._write(FINAL, record)
        with suppress(OSError):
            set_aside_final(self._folder)

    def end(self) -> None:
        if self._joins_pass and self.trainer is not None:
            self._outputs.join()
        if self._folder is None:
            return
        record, last = self._record(), self._last
        if self.trainer is not None:
            if self.trainer.args.load_best_model_at_end and (best := self.trainer.state.best_model_checkpoint):
                record.best_step = step_of(Path(best))
        elif last is not None and have_same_values(_model_of(last).weights, _model_of(record).weights):
            if _model_of(last).no_outputs != _TOO_OFTEN:
                self._update_final()
                return
            record.time = last.time  # Anything that the script has saved since then should have these weights.
        elif last is not None and last.updates == record.updates:  # The script has loaded, averaged or merged them.
            record.updates = None
            with suppress(OSError):
                set_aside_final(self._folder)
        self._write(FINAL, self._completed(record, together=self.trainer is not None))

    def pause(self) -> None:
        trained, self._in_epoch = self._in_epoch and self._updates, False
        stopped = self.reporter.pending.raises and self.reporter.report.verdict == "fail"
        if self.trainer is None and self._has_evaluated and not (trained or stopped):
            self._update_final()
        if self.trainer is not None or not trained or stopped:
            return
        if self._joins_pass and not self.run.interrupted:
            self._outputs.join()
        if self._folder is None:
            return
        record, began = self._record(), time.monotonic()
        self._pauses += 1
        is_due = self._pauses <= _ALWAYS_RECORDED_EPOCHS or began >= self._next_full or self._outputs.needs_all_ranks
        if self._last is None or is_due:
            self._completed(record, together=not self.run.interrupted)
            self._next_full = began + _INTERVAL_PER_COST * (time.monotonic() - began)
        else:
            _model_of(record).no_outputs, record.tokens = _TOO_OFTEN, self._last.tokens
        self._write(FINAL, record)

    def _read(self, section: str, read: Callable[[TrainingObjects], Any]) -> None:
        """Before the run can change it. A section that cannot be read must not cost the rest of the record."""
        if section in self._sections:
            try:
                read(self.run)
            except Exception as error:
                self._sections.remove(section)
                self.reporter.failed(error, "record")

    def _update_final(self) -> None:
        """A loop has evaluated the weights of its last record, or has ended with them."""
        if self._folder is not None and self._last is not None and (self._folder / FINAL).exists():
            new = self._record([name for name in self._sections if name not in ("model", "tokens")])
            self._write(FINAL, replace(self._last, data=new.data, examples=new.examples, history=new.history))

    def _write(self, name: str, record: Record) -> None:
        folder, self._last, self._has_evaluated = self._folder, record, False
        assert folder is not None
        try:
            write(record, folder / name, examples=self._written_examples != self._seen.version)
            self._written_examples = self._seen.version
            for path in folder.glob(CHECKPOINT_RECORDS) if self.trainer is not None else ():
                if not checkpoint_folder(self.trainer).with_name(path.stem.removeprefix("record-")).is_dir():
                    path.unlink()
        except OSError as error:
            with suppress(OSError):
                (folder / name).unlink()  # An outdated record must not be mistaken for this one.
            self.emit(InternalError("record", f"{folder} cannot be written: {error.strerror or error}"))

    def _record(self, sections: list[str] | None = None) -> Record:
        """The part that needs no dry run."""
        run, processor = self.run, self.run.processor if self.trainer is None else self.trainer.processing_class
        record = capture(
            run.dry_run.model,
            processor,
            run=run,
            collected=self._seen,
            sections=sections or self._sections,
            calls_tokenizer=False,
        )
        record.began, record.updates = self._began, self._updates if self.trainer is None else None
        return record

    def _completed(self, record: Record, *, together: bool) -> Record:
        model, tokens, rows = record.model, record.tokens, self._seen.rows
        assert model is not None and tokens is not None
        inputs: dict[str, Any] = {}
        model.no_outputs = ""
        try:
            inputs, model.outputs = self._outputs.record(
                rows.inputs or made_up_inputs(self.setup.model), together=together
            )
        except Unavailable as reason:
            if row := self._evaluated and self._evaluated.for_weights(model.weights):
                inputs, model.outputs = row
            else:
                model.no_outputs = self._report_unavailable(reason)
        model.inputs = {key: as_array(value) for key, value in inputs.items()}
        try:
            add_tokenizer(tokens, self.setup.tokenizer and self.setup.tokenizer.source, rows)
        except Unavailable as reason:
            self._report_unavailable(reason)
        return record

    def _report_unavailable(self, reason: Unavailable) -> str:
        if isinstance(reason, NoResources):
            self.emit(InternalError("record", f"a part of it is missing: {reason}"))
        return str(reason)


def _model_of(record: Record) -> ModelInfo:
    assert record.model is not None
    return record.model
