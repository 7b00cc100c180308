"""Tries the first save in a dry run, and verifies each checkpoint."""

import tempfile
from pathlib import Path
from typing import Any

from trainguard.compat.models import unwrapped
from trainguard.compat.ownership import is_user_defined, user_callback, user_method
from trainguard.compat.transformers_ import saving
from trainguard.facts.run import Checkpoint, DiskRoom, SaveFailure, SavePart
from trainguard.inspection.checkpoint import compare, read_headers
from trainguard.inspection.disk import disk_room, unwritable
from trainguard.inspection.source import defined_at
from trainguard.isolation.dry_run import DryRun, Unavailable, UserCodeError, user_code
from trainguard.monitors.base import Monitor


class FirstSaveMonitor(Monitor):
    facts = (SaveFailure, DiskRoom)

    def preflight(self) -> None:
        self.start()

    def start(self) -> None:
        if (trainer := self.trainer) is None:
            self.skip("the loop does its own saving", SaveFailure)
            return
        if self.live and not trainer.args.should_save:
            return
        if reason := unwritable(Path(trainer.args.output_dir)):
            self._fail("folder", "args.output_dir", reason)
        elif room := disk_room(trainer, live=self.live):
            self.emit(room)
        writers: list[tuple[SavePart, str, saving.Writer, Any]] = []
        if trainer.args.save_strategy != "no" and not saving.own_checkpointing(trainer):
            writers += saving.checkpoint_writers(trainer, live=self.live)
        if own := saving.own_model_saving(trainer):
            self.skip(f"the model is saved by the code at {defined_at(own)}", SaveFailure)
        else:
            writers += saving.model_writers(trainer)
            if not saving.has_local_weights(trainer):
                self.skip("sharded weights are not gathered to try their saving", SaveFailure)
        try:
            errors = DryRun().run(lambda: [_attempt(write) for _, _, write, _ in writers]) if writers else []
        except Unavailable as reason:
            self.skip(f"saving cannot be tried in a dry run ({reason})", SaveFailure)
            return
        for (part, location, _, code), error in zip(writers, errors, strict=True):
            if isinstance(error, UserCodeError):
                self._fail(part, location, str(error).removeprefix("Unsavable: "), certain=not is_user_defined(code))
            elif error is not None:
                self.skip(f"the {part} could not be written to a scratch folder ({error})", SaveFailure)

    def _fail(self, part: SavePart, location: str, error: str, *, certain: bool = True) -> None:
        trainer = self.trainer
        assert trainer is not None
        scheduled = trainer.args.save_strategy != "no" and not saving.own_checkpointing(trainer)
        self.emit(SaveFailure(part, error, location, scheduled, self.live, certain))


def _attempt(write: saving.Writer) -> Unavailable | None:
    try:
        with user_code():
            write(tempfile.gettempdir())
    except UserCodeError as error:
        return Unavailable(str(error)) if isinstance(error.__cause__, OSError) or "os error" in str(error) else error
    except Unavailable as reason:
        return reason
    return None


class CheckpointMonitor(Monitor):
    facts = (Checkpoint,)

    def preflight(self) -> None:
        self.skip("no checkpoint is written before training", Checkpoint)

    def saved(self) -> None:
        if (trainer := self.trainer) is None or not trainer.args.should_save:
            return
        folder = saving.checkpoint_folder(trainer)
        if not folder.is_dir() or (headers := read_headers(folder)) is None:
            self.skip("the checkpoint's folder holds no safetensors file to read", Checkpoint)
            return
        own = (
            saving.own_model_saving(trainer)
            or saving.own_checkpointing(trainer)
            or user_method(unwrapped(trainer.model), "state_dict")
            or user_callback(trainer, "on_save")
        )
        found = compare(trainer.model, self.run.optimizer, headers)
        if own and found.missing and headers.other_formats:
            self.skip("some weights may be in files other than safetensors", Checkpoint)
            return
        custom = defined_at(own) if own else None
        self.emit(
            Checkpoint(
                str(folder), found.trained, found.missing, found.empty, headers.damage, custom, headers.other_formats
            )
        )
