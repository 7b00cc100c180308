"""Tries the first save in a dry run, and sees whether the output folder can take the checkpoints."""

import errno
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from math import ceil, prod
from pathlib import Path
from typing import Any

from trainguard.compat.models import full_shape, unwrapped
from trainguard.compat.ownership import is_user_defined
from trainguard.compat.transformers_ import saving
from trainguard.compat.transformers_.real_run import begin_training, real_run
from trainguard.facts.run import DiskRoom, SaveFailure, SavePart
from trainguard.inspection.source import defined_at
from trainguard.isolation.dry_run import DryRun, Unavailable, UserCodeError, user_code
from trainguard.monitors.base import Monitor


class FirstSaveMonitor(Monitor):
    facts = (SaveFailure, DiskRoom)

    def start(self) -> None:
        if (trainer := self.trainer) is None:
            self.skip("the loop does its own saving", SaveFailure)
            return
        if self.live and not trainer.args.should_save:
            self.reporter.not_applicable("another rank does the saving", SaveFailure)
            return
        self._scheduled = trainer.args.save_strategy != "no" and not saving.own_checkpointing(trainer)
        run = real_run(trainer)
        self._check_folder(Path(run.output_dir))
        writers: list[tuple[SavePart, str, saving.Writer, Any]] = []
        if self._scheduled:
            writers += saving.checkpoint_writers(trainer, live=self.live)
        if own := saving.own_model_saving(trainer):
            self.skip(f"the model is saved by the code at {defined_at(own)}", SaveFailure)
        else:
            writers += saving.model_writers(trainer)
            if not saving.has_local_weights(trainer):
                self.skip("sharded weights are not gathered to try their saving", SaveFailure)
        try:
            errors = DryRun().run(lambda: self._attempt_all([write for _, _, write, _ in writers])) if writers else []
        except Unavailable as reason:
            self.skip(f"saving cannot be tried in a dry run ({reason})", SaveFailure)
            return
        self.reporter.checked(SaveFailure)
        for (part, location, _, code), error in zip(writers, errors, strict=True):
            if isinstance(error, UserCodeError):
                text, certain = str(error).removeprefix("Unsavable: "), not is_user_defined(code)
                self.emit(SaveFailure(part, text, location, self._scheduled, self.live, certain, run.saves_at_end))
            elif error is not None:
                self.skip(f"the {part} could not be written to a scratch folder ({error})", SaveFailure)

    preflight = start

    def _attempt_all(self, writers: list[saving.Writer]) -> list[Unavailable | None]:
        if not self.live:
            with suppress(Exception):  # Then training will not begin, which says nothing about saving.
                begin_training(self.trainer)
        return list(map(_attempt, writers))

    def _check_folder(self, folder: Path) -> None:
        """Creates no folder, and leaves no file."""
        try:
            existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
            if self.live:
                tempfile.TemporaryFile(dir=existing).close()
            else:
                _require_writable(existing)
        except (OSError, ValueError) as error:
            text = f"{folder} ({getattr(error, 'strerror', None) or error})"
            self.emit(SaveFailure("folder", text, "args.output_dir", self._scheduled, self.live))
            return
        if (usage := shutil.disk_usage(existing)).total:  # Object stores that are mounted as folders report no size.
            self.emit(_disk_room(self.trainer, folder, usage.free, live=self.live))


def _require_writable(folder: Path) -> None:
    """Asks the system, as a check writes nothing in the user's folders, even for a moment."""
    if not folder.is_dir():
        raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
    if not os.access(folder, os.W_OK | os.X_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))


def _attempt(write: saving.Writer) -> Unavailable | None:
    try:
        with user_code():
            write(tempfile.gettempdir())
    except UserCodeError as error:
        return Unavailable(str(error)) if isinstance(error.__cause__, OSError) or "os error" in str(error) else error
    except Unavailable as reason:
        return reason
    return None


def _disk_room(trainer: Any, folder: Path, free: int, *, live: bool) -> DiskRoom:
    args, model = trainer.args, unwrapped(trainer.model)
    sizes = [(prod(full_shape(p)) * p.element_size(), p.requires_grad) for p in model.parameters()]
    trained = sum(size for size, trains in sizes if trains)
    size = trained if saving.saved_adapters(model) else sum(size for size, _ in sizes)
    optim = str(getattr(args.optim, "value", args.optim))
    saves_optimizer = args.save_strategy != "no" and not args.save_only_model
    if saves_optimizer and optim.startswith("adamw_torch") and "bit" not in optim:
        size += 2 * trained  # Adam's moments. Other optimizers keep less, and are left out.
    count = _saves(trainer, live=live)
    if args.save_total_limit:
        # The oldest is deleted only once the newest is written.
        present = len(list(folder.glob("checkpoint-*")))
        count = min(count, max(args.save_total_limit + 1 - present, 1))
    return DiskRoom(str(folder), free, size, count, live)


def _saves(trainer: Any, *, live: bool) -> int:
    """How many checkpoints are certain to come."""
    args, state = trainer.args, trainer.state
    if args.save_strategy == "steps" and 0 < args.save_steps < 1:
        return int(1 / args.save_steps)
    if args.save_strategy == "steps" and args.save_steps:
        return max(ceil((state.max_steps - state.global_step if live else args.max_steps) / args.save_steps), 1)
    if args.save_strategy == "epoch" and live and state.num_train_epochs < sys.maxsize:
        return max(ceil(state.num_train_epochs - (state.epoch or 0)), 1)
    return max(ceil(args.num_train_epochs), 1) if args.save_strategy == "epoch" and args.max_steps <= 0 else 1
