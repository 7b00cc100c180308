"""Keeps a record of the model at each checkpoint and at the end, for `trainguard verify`."""

import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from trainguard.checks.monitor import DONE, Monitor
from trainguard.checks.saved.facts import Inference, Reloaded
from trainguard.compat import models
from trainguard.compat.ownership import user_model_code
from trainguard.compat.torch_.probing import architecture_class
from trainguard.compat.transformers_.checkpoint_files import step_of
from trainguard.compat.transformers_.saving import checkpoint_folder
from trainguard.compat.transformers_.trainer_patches import wrap_evaluation_loop
from trainguard.core.facts.batch import Batch
from trainguard.core.findings import Skipped
from trainguard.engine.errors import InternalError
from trainguard.inspection.setup import find_tokenizer
from trainguard.inspection.source import defined_at
from trainguard.isolation.dry_run import DryRun, NoResources, Unavailable, user_code
from trainguard.records import tokens
from trainguard.records.evaluated import EvaluatedRow
from trainguard.records.model import precision_of, settings_of, source_of, state_digest
from trainguard.records.passes import OutputRecorder
from trainguard.records.processor import media_processors, processor_settings
from trainguard.records.record import CHECKPOINT_RECORDS, FINAL, Record, Tokens, name_for, set_aside_final, write
from trainguard.records.rows import Rows, cut_rows, made_up_inputs
from trainguard.records.weights import adapter_names, have_same_values, read_deltas, read_weights

_TAIL_TOKENS = 8
_ALWAYS_RECORDED_EPOCHS = 3
_INTERVAL_PER_COST = 50
"""In a loop's later epochs, outputs are recorded only after this many times the duration of a record has passed."""
_KILLED = "the run was stopped while it wrote the record"
_TOO_OFTEN = "the loop's epochs are too short to run the model after each"


class RecordMonitor(Monitor):
    facts = (Reloaded, Inference)

    def prepare(self) -> None:
        self._folder = self.reporter.folder if self.live and self.run.accelerator.is_main_process else None
        self._rows, self._updates, self._in_epoch = Rows(), 0, False
        self._began, self._last = time.time(), cast("Record | None", None)
        self._is_mixed = self.run.accelerator.mixed_precision != "no"  # Its state may be reset before a loop's end.
        self._pauses, self._next_full = 0, 0.0
        self._outputs = OutputRecorder(self.run, self.run.dry_run, self.run.sync, self.setup.model)
        self._evaluated: EvaluatedRow | None = None
        self._joins_pass = self.live and self._folder is None and self._outputs.needs_all_ranks
        if models.device_of(self.run.dry_run.model).type == "xla":
            if self._folder is not None:
                self.emit(Skipped("record", "no record is kept on XLA, where reading on one rank may block the others"))
            self._folder, self._joins_pass = None, False

    def start(self) -> None:
        takes_hook = self._folder is not None and self.trainer is not None and self.run.traceable
        if takes_hook and self._outputs.needs_real_pass and not self.setup.model.encoder_decoder:
            self._evaluated = EvaluatedRow(self.run.model, lambda error: self.reporter.failed(error, *self.facts))
            wrap_evaluation_loop(self.patcher, self.trainer, self.contained(self._evaluated.around_evaluation))

    def epoch(self) -> None:
        """Training continues, so an existing final record no longer describes the final weights."""
        self._in_epoch = True
        if self._folder is not None:
            with suppress(OSError):
                set_aside_final(self._folder)

    def batch(self, inputs: Any, batch: Batch) -> Any:
        if self._folder is not None:
            dry_run = self.run.dry_run
            self._rows = cut_rows(batch, dry_run.model, self.setup.model, on_host=dry_run.on_host)
            if any(each.kind == "token type" for each in self.run.bounds.candidates(batch)):
                self._rows.inputs.pop("token_type_ids", None)
        return DONE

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
            self._write(name, replace(record, no_outputs=_KILLED, no_tokens=_KILLED))
            self._write(name, self._completed(record, together=True))

    def end(self) -> None:
        if self._joins_pass and self.trainer is not None:
            self._outputs.join()
        if self._folder is None:
            return
        record, last = self._record(), self._last
        if self.trainer is not None:
            if self.trainer.args.load_best_model_at_end and (best := self.trainer.state.best_model_checkpoint):
                record.best_step = step_of(Path(best))
        elif last is not None and have_same_values(last.weights, record.weights):
            if last.no_outputs != _TOO_OFTEN:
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
            tokenized = {
                name: getattr(self._last, name) for name in ("tokens", "no_tokens", "endings", "trained_specials")
            }
            record = replace(record, no_outputs=_TOO_OFTEN, **tokenized)
        self._write(FINAL, record)

    def _write(self, name: str, record: Record) -> None:
        folder, self._last = self._folder, record
        assert folder is not None
        try:
            write(record, folder / name)
            for path in folder.glob(CHECKPOINT_RECORDS) if self.trainer is not None else ():
                if not checkpoint_folder(self.trainer).with_name(path.stem.removeprefix("record-")).is_dir():
                    path.unlink()
        except OSError as error:
            with suppress(OSError):
                (folder / name).unlink()  # An outdated record must not be mistaken for this one.
            self.emit(InternalError("record", f"{folder} cannot be written: {error.strerror or error}"))

    def _record(self) -> Record:
        """The part that needs no dry run."""
        model, trainer = self.run.dry_run.model, self.trainer
        base, custom = models.without_adapters(model), user_model_code(model)
        config = getattr(vars(base).get("config"), "__dict__", {})
        (active, idle), weights = adapter_names(model), read_weights(self.run.model)
        revision = config.get("_commit_hash")
        return Record(
            time=time.time(),
            step=trainer and trainer.state.global_step,
            model_class=architecture_class(base).__name__,
            classes=self.setup.model.classes,
            precision=precision_of(model, mixed=self._is_mixed),
            attention=getattr(vars(base).get("config"), "_attn_implementation", None),
            settings=settings_of(model),
            adapters=active,
            idle_adapters=idle,
            own_code=custom and (defined_at(custom) or "a module or a hook"),
            weights=weights,
            endings=tokens.endings(self._rows.targets, self.setup.model.stop_ids),
            began=self._began,
            updates=self._updates if trainer is None else None,
            base=source_of(config.get("_name_or_path")) or None,
            base_revision=revision if isinstance(revision, str) else None,
            deltas=read_deltas(self.run.model, weights),
            saves_tokenizer=trainer is not None
            and (trainer.processing_class is None or find_tokenizer(trainer.processing_class) is not None),
        )

    def _completed(self, record: Record, *, together: bool) -> Record:
        try:
            inputs = self._rows.inputs or made_up_inputs(self.setup.model)
            record.inputs, record.outputs = self._outputs.record(inputs, together=together)
        except Unavailable as reason:
            if row := self._evaluated and self._evaluated.for_weights(record.weights):
                record.inputs, record.outputs = row
            else:
                record.no_outputs = self._report_unavailable(reason)
        try:
            if self.setup.tokenizer is None:
                raise Unavailable("the guard was given no tokenizer")
            record.tokens, record.endings, record.trained_specials = DryRun().run(self._tokenized)
        except Unavailable as reason:
            record.no_tokens = self._report_unavailable(reason)
        for part in media_processors(self.trainer and self.trainer.processing_class):
            with suppress(TypeError, ValueError):  # Settings that are not JSON cannot be saved either.
                record.processors[type(part).__name__] = processor_settings(part)
        return record

    def _tokenized(self) -> tuple[Tokens, list[list[int]], list[int]]:
        assert self.setup.tokenizer is not None
        tokenizer, targets = self.setup.tokenizer, self._rows.targets
        last = {token for row in targets for token in row[-_TAIL_TOKENS:]}
        with user_code():
            found = tokens.read_tokens(tokenizer.source, [*map(tokenizer.decode, self._rows.texts), tokens.SENTENCE])
            special = tokens.special_ids(tokenizer.source)
            blank = {token for token in last if not tokenizer.decode([token]).strip()}
        trained = special.intersection(token for row in targets for token in row)
        return found, tokens.endings(targets, special, blank), sorted(trained)

    def _report_unavailable(self, reason: Unavailable) -> str:
        if isinstance(reason, NoResources):
            self.emit(InternalError("record", f"a part of it is missing: {reason}"))
        return str(reason)
