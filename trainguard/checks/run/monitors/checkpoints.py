"""Compares each checkpoint that Trainer writes with the model, using only the file headers."""

from pathlib import Path
from typing import Any

from trainguard.checks.monitor import Monitor
from trainguard.checks.run.facts.saving import Checkpoint
from trainguard.checks.run.readers.checkpoint_contents import Headers, compare_with_model, has_shards, read_headers
from trainguard.compat.models import unwrapped
from trainguard.compat.ownership import user_callback, user_method
from trainguard.compat.transformers_ import saving, sharded_checkpoints
from trainguard.inspection.source import defined_at


class CheckpointMonitor(Monitor):
    facts = (Checkpoint,)
    live_only = "no checkpoint is written before training"

    def saved(self) -> None:
        if (trainer := self.trainer) is None or not trainer.args.should_save:
            return
        folder = saving.checkpoint_folder(trainer)
        custom_code = (
            saving.custom_model_saving(trainer)
            or saving.custom_checkpointing(trainer)
            or user_method(unwrapped(trainer.model), "state_dict")
            or user_callback(trainer, "on_save")
        )
        custom = defined_at(custom_code) if custom_code else None
        headers = read_headers(folder) if folder.is_dir() else None
        if headers is None and _has_only_shards(trainer, folder):
            self._report_shards(folder, custom)
            return
        if headers is None:
            self.skip("the checkpoint has no safetensors file", Checkpoint)
            return
        trained, missing, empty = compare_with_model(trainer.model, self.run.optimizer, headers)
        if custom_code and missing and headers.other_formats:
            self.skip("some weights may be in files other than safetensors", Checkpoint)
            return
        self.emit(Checkpoint(str(folder), trained, missing, empty, headers.damage, custom, headers.other_formats))

    def _report_shards(self, folder: Path, custom: str | None) -> None:
        if self.trainer.args.process_index:
            return
        if faults := sharded_checkpoints.weight_faults(self.trainer, folder):  # They may be in another rank's folder.
            self.emit(Checkpoint(str(folder), 0, (), (), faults[0], custom, has_shards=True))
        elif (sizes := sharded_checkpoints.stored_sizes(folder)) is not None:
            compared = compare_with_model(self.trainer.model, self.run.optimizer, Headers(sizes))
            self.emit(Checkpoint(str(folder), *compared, None, custom, has_shards=False))
        elif self.trainer.is_deepspeed_enabled:  # Its files, if complete, contain all that its optimizer trains.
            self.reporter.checked(Checkpoint)
        else:
            self.skip("the checkpoint's shards are in a format that has no index to read", Checkpoint)


def _has_only_shards(trainer: Any, folder: Path) -> bool:
    """FSDP with a sharded state dict, and ZeRO-3 that is not configured to gather the weights."""
    return has_shards(folder) and not any(folder.glob("*model.bin*")) and sharded_checkpoints.can_be_read(trainer)
