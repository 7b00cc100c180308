"""Rehearses the first save, and verifies each checkpoint."""

import tempfile
import warnings
from pathlib import Path

from trainguard.compat.models import unwrapped
from trainguard.compat.transformers_ import saving
from trainguard.compat.transformers_.overrides import override, own_callback
from trainguard.facts.run import Checkpoint, DiskRoom, SaveFailure, SavePart
from trainguard.inspection.checkpoint import compare, read_headers
from trainguard.inspection.disk import disk_room, unwritable
from trainguard.inspection.randomness import randomness_kept
from trainguard.inspection.source import defined_at, describe
from trainguard.monitors.base import Monitor
from trainguard.probes.sandbox import attributes_kept


class FirstSave(Monitor):
    facts = (SaveFailure, DiskRoom)

    def preflight(self) -> None:
        self.start()

    def start(self) -> None:
        if (trainer := self.run.trainer) is None:
            self.guard.skip("the loop does its own saving", SaveFailure)
            return
        if self.guard.live and not trainer.args.should_save:
            return
        if reason := unwritable(Path(trainer.args.output_dir)):
            self._fail("folder", "args.output_dir", reason)
        elif room := disk_room(trainer, live=self.guard.live):
            self.guard.feed(room)
        writers: list[tuple[SavePart, str, saving.Writer]] = []
        if trainer.args.save_strategy != "no" and not saving.own_checkpointing(trainer):
            writers += saving.checkpoint_writers(trainer, live=self.guard.live)
        if own := saving.own_model_saving(trainer):
            self.guard.skip(f"the model is saved by the code at {defined_at(own)}", SaveFailure)
        else:
            writers += saving.model_writers(trainer)
            if not saving.has_local_weights(trainer):
                self.guard.skip("sharded weights are not gathered to rehearse their saving", SaveFailure)
            elif reason := saving.refused_weights(trainer):
                self._fail("weights", "model.state_dict()", reason)
        kept = attributes_kept([trainer.args, trainer.processing_class])
        with randomness_kept(), kept, warnings.catch_warnings(action="ignore"):
            for part, location, write in writers:
                self._rehearse(part, location, write)

    def _rehearse(self, part: SavePart, location: str, write: saving.Writer) -> None:
        try:
            with tempfile.TemporaryDirectory(prefix="trainguard-") as folder:
                write(folder)
        except OSError as error:
            self.guard.skip(f"the {part} could not be written to a scratch folder ({describe(error)})", SaveFailure)
        except Exception as error:
            self._fail(part, location, describe(error))

    def _fail(self, part: SavePart, location: str, error: str) -> None:
        trainer = self.run.trainer
        assert trainer is not None
        scheduled = trainer.args.save_strategy != "no" and not saving.own_checkpointing(trainer)
        self.guard.feed(SaveFailure(part, error, location, scheduled, self.guard.live))


class Checkpoints(Monitor):
    facts = (Checkpoint,)

    def preflight(self) -> None:
        self.guard.skip("no checkpoint is written before training", Checkpoint)

    def saved(self) -> None:
        if (trainer := self.run.trainer) is None or not trainer.args.should_save:
            return
        folder = saving.checkpoint_folder(trainer)
        if not folder.is_dir() or (headers := read_headers(folder)) is None:
            self.guard.skip("the checkpoint's folder holds no safetensors file to read", Checkpoint)
            return
        own = (
            saving.own_model_saving(trainer)
            or saving.own_checkpointing(trainer)
            or override(unwrapped(trainer.model), "state_dict")
            or own_callback(trainer, "on_save")
        )
        found = compare(trainer.model, self.run.optimizer, headers)
        if own and found.missing and headers.other_formats:
            self.guard.skip("some weights may be in files other than safetensors", Checkpoint)
            return
        custom = defined_at(own) if own else None
        self.guard.feed(
            Checkpoint(
                str(folder), found.trained, found.missing, found.empty, headers.damage, custom, headers.other_formats
            )
        )
