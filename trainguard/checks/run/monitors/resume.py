"""Compares a resumed run with the run that wrote its checkpoint.

The saved batch size is scanned from `training_args.bin`, which is never unpickled. Shards are not compared with the
model.
"""

from pathlib import Path
from typing import Any

from trainguard.checks.monitor import Monitor
from trainguard.checks.run.facts.resuming import Restart, Resume, UnusableCheckpoint
from trainguard.checks.run.readers.checkpoint_contents import (
    compare_with_model,
    custom_loading,
    has_weights_of,
    read_headers,
)
from trainguard.compat.models import unwrapped
from trainguard.compat.ownership import user_method
from trainguard.compat.shards import is_flattened
from trainguard.compat.transformers_ import checkpoint_files, resuming, saving


class ResumeMonitor(Monitor):
    facts = (Resume, Restart)

    def preflight(self) -> None:
        planned = None if self.trainer is None else resuming.planned_resume(self.trainer)
        if isinstance(planned, UnusableCheckpoint):
            self.skip("there is no complete checkpoint to compare the job with", Resume)
        elif planned is not None:
            self._report(self.trainer, planned)

    def start(self) -> None:
        trainer = self.trainer
        if trainer is not None and trainer.args.process_index == 0 and (folder := resuming.running_resume(trainer)):
            self._report(trainer, folder)
        elif trainer is not None and not trainer.state.global_step and not is_flattened(trainer.model):
            for folder, step in resuming.unfinished_runs(trainer):
                if has_weights_of(trainer.model, folder):
                    self.emit(Restart(str(folder), step, trainer.state.max_steps))

    def _report(self, trainer: Any, folder: Path) -> None:
        if (step := checkpoint_files.saved_step(folder)) is None:
            self.skip("the checkpoint's trainer_state.json cannot be read here", Resume)
            return
        saved, now = resuming.step_sizes(trainer, folder, live=self.live)
        if saved is None:
            self.skip("the checkpoint does not record its batch size", Resume)
        restored = resuming.has_optimizer_state(folder) or bool(user_method(trainer, "_load_optimizer_and_scheduler"))
        skips = not trainer.args.ignore_data_skip and step > 0
        unloaded, custom = self._unloaded(trainer, folder), custom_loading(trainer.model, resumes=True)
        is_empty = bool(unloaded) and (headers := read_headers(folder)) is not None and not headers.sizes
        self.emit(Resume(str(folder), step, restored, unloaded, saved, now, skips, is_empty, custom))

    def _unloaded(self, trainer: Any, folder: Path) -> tuple[str, ...]:
        model = unwrapped(trainer.model)
        custom = user_method(trainer, "_load_from_checkpoint") or user_method(model, "load_state_dict")
        headers = None if custom or not saving.has_local_weights(trainer) else read_headers(folder)
        if headers is None or headers.damage or headers.other_formats:
            self.skip("the resumed weights do not come from safetensors files alone", Resume)
            return ()
        exact = resuming.loads_by_exact_name(model, folder) and not saving.saved_adapters(model)
        renames = not exact or resuming.was_built_from(model, folder)
        return compare_with_model(model, self.run.optimizer, headers, renames=renames)[1]
