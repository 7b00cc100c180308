"""Compares a resumed run with its checkpoint."""

from pathlib import Path
from typing import Any

from trainguard.compat.models import unwrapped
from trainguard.compat.ownership import user_method
from trainguard.compat.transformers_ import resuming
from trainguard.compat.transformers_.saving import has_local_weights, saved_adapters
from trainguard.facts.run import Resume
from trainguard.inspection.checkpoint import compare, read_headers
from trainguard.inspection.source import describe
from trainguard.monitors.base import Monitor


class ResumeMonitor(Monitor):
    facts = (Resume,)

    def preflight(self) -> None:
        if (trainer := self.trainer) is not None and (folder := resuming.planned_resume(trainer.args)):
            self._compare(trainer, folder)

    def start(self) -> None:
        trainer = self.trainer
        if trainer is not None and trainer.args.process_index == 0 and (folder := resuming.running_resume(trainer)):
            self._compare(trainer, folder)

    def _compare(self, trainer: Any, folder: Path) -> None:
        try:
            step = int(resuming.saved_state(folder)["global_step"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            self.skip(f"the checkpoint to resume cannot be read here ({describe(error)})", Resume)
            return
        saved, now = resuming.step_sizes(trainer, folder, live=self.live)
        if saved is None:
            self.skip("the checkpoint does not tell its batch size", Resume)
        restored = resuming.has_optimizer_state(folder) or bool(user_method(trainer, "_load_optimizer_and_scheduler"))
        skips = not trainer.args.ignore_data_skip and step > 0
        self.emit(Resume(str(folder), step, restored, self._unloaded(trainer, folder), saved, now, skips))

    def _unloaded(self, trainer: Any, folder: Path) -> tuple[str, ...]:
        model = unwrapped(trainer.model)
        own = user_method(trainer, "_load_from_checkpoint") or user_method(model, "load_state_dict")
        headers = None if own or not has_local_weights(trainer) else read_headers(folder)
        if headers is None or headers.damage or headers.other_formats:
            self.skip("the resumed weights do not come from safetensors files alone", Resume)
            return ()
        exact = resuming.loads_by_exact_name(model, folder) and not saved_adapters(model)
        renames = not exact or resuming.was_built_from(model, folder)
        return compare(model, self.run.optimizer, headers, renames=renames).missing
