"""Compares a resumed run with its checkpoint."""

from pathlib import Path
from typing import Any

from trainguard.compat.models import unwrapped
from trainguard.compat.transformers_ import resuming
from trainguard.compat.transformers_.overrides import override
from trainguard.compat.transformers_.saving import adapter_configs, has_local_weights
from trainguard.facts.run import Resume
from trainguard.inspection.checkpoint import compare, read_headers
from trainguard.inspection.source import describe
from trainguard.monitors.base import Monitor


class ResumeMonitor(Monitor):
    facts = (Resume,)

    def preflight(self) -> None:
        if (trainer := self.run.trainer) is not None and (folder := resuming.planned_resume(trainer.args)):
            self._compare(trainer, folder)

    def start(self) -> None:
        trainer = self.run.trainer
        if trainer is not None and trainer.args.process_index == 0 and (folder := resuming.running_resume(trainer)):
            self._compare(trainer, folder)

    def _compare(self, trainer: Any, folder: Path) -> None:
        try:
            step = int(resuming.saved_state(folder)["global_step"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            self.guard.skip(f"the checkpoint to resume cannot be read here ({describe(error)})", Resume)
            return
        saved, now = resuming.step_sizes(trainer, folder, live=self.guard.live)
        if saved is None:
            self.guard.skip("the checkpoint does not tell its batch size", Resume)
        restored = resuming.has_optimizer_state(folder) or bool(override(trainer, "_load_optimizer_and_scheduler"))
        skips = not trainer.args.ignore_data_skip and step > 0
        self.guard.feed(Resume(str(folder), step, restored, self._unloaded(trainer, folder), saved, now, skips))

    def _unloaded(self, trainer: Any, folder: Path) -> tuple[str, ...]:
        model = unwrapped(trainer.model)
        own = override(trainer, "_load_from_checkpoint") or override(model, "load_state_dict")
        headers = None if own or not has_local_weights(trainer) else read_headers(folder)
        if headers is None or headers.damage or headers.other_formats:
            self.guard.skip("the resumed weights do not come from safetensors files alone", Resume)
            return ()
        exact = resuming.loads_by_exact_name(model, folder) and not adapter_configs(model)
        renames = not exact or resuming.was_built_from(model, folder)
        return compare(model, self.run.optimizer, headers, renames=renames).missing
