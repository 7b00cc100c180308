"""Tries the first save in a dry run, and checks that the output folder is writable and has enough space.

No weights are written. Custom saving code runs only if one of the standard parts fails; a fault in that code itself is
not looked for, because it may rely on state that only training creates. With FSDP's sharded state dict, a checkpoint
has no config or tokenizer, so a fault in those is a warning.
"""

import errno
import os
import re
import shutil
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import ceil, prod
from pathlib import Path
from typing import Any

from trainguard.checks.monitor import Monitor
from trainguard.checks.run.facts.saving import DiskRoom, SaveFailure
from trainguard.compat.models import full_shape, unwrapped
from trainguard.compat.ownership import is_user_defined
from trainguard.compat.patcher import Patcher
from trainguard.compat.transformers_ import custom_saving, saving
from trainguard.compat.transformers_.real_run import begin_training, real_run
from trainguard.compat.transformers_.trainer import prepare_for_dry_run
from trainguard.inspection.source import defined_at
from trainguard.isolation.dry_run import DryRun, Unavailable, UserCodeError, user_code
from trainguard.probes.fake_weights import replace_tensors

_CHECKPOINT_ONLY_PARTS = ("state", "scheduler")
_STATE_DICT_ERROR = re.compile(r"share memory|shared tensors|non contiguous|expected torch.Tensor")
"""How safetensors and Transformers refuse a state dict."""


class FirstSaveMonitor(Monitor):
    facts = (SaveFailure, DiskRoom)

    def start(self) -> None:
        if (trainer := self.trainer) is None:
            self.skip("the loop has custom saving code", SaveFailure)
            return
        if self.live and not trainer.args.should_save:
            self.reporter.not_applicable("another rank does the saving", SaveFailure)
            return
        saves = trainer.args.save_strategy != "no"
        self._scheduled = saves and not saving.custom_checkpointing(trainer)
        run = real_run(trainer)
        self._check_folder(Path(run.output_dir))
        writers = [
            *(saving.checkpoint_writers(trainer, live=self.live) if saves else ()),
            *saving.model_writers(trainer),
        ]
        if not saving.has_known_weights(trainer):
            self.skip(
                "the weights are flattened, or sharded outside Trainer, so their saved form is unknown", SaveFailure
            )
        try:
            errors = DryRun().run(lambda: self._attempt_all([write for _, _, write, _ in writers]))
        except Unavailable as reason:
            self.skip(f"saving cannot be tried in a dry run ({reason})", SaveFailure)
            return
        self.reporter.checked(SaveFailure)
        for (part, location, _, code), error in zip(writers, errors, strict=True):
            if isinstance(error, UserCodeError):
                text, certain = str(error).removeprefix("Unsavable: "), not is_user_defined(code)
                failure = SaveFailure(part, text, location, self._scheduled, self.live, certain, run.saves_at_end)
                if part not in _CHECKPOINT_ONLY_PARTS and not saving.saves_model(trainer):
                    failure = replace(failure, scheduled=False, saved_at_end=False)
                is_checkpoint_only = part in _CHECKPOINT_ONLY_PARTS
                if (
                    custom := saving.custom_checkpointing(trainer)
                    if is_checkpoint_only
                    else saving.custom_model_saving(trainer)
                ):
                    self._confirm(replace(failure, certain=False), custom)
                else:
                    self.emit(failure)
            elif error is not None:
                self.skip(f"the {part} could not be written to a temporary folder ({error})", SaveFailure)

    preflight = start

    def _confirm(self, failure: SaveFailure, custom: Any) -> None:
        """Custom code may leave the part out, or write it differently. Only the same exception counts."""
        unknown = f"the {failure.part} is saved by the code at {defined_at(custom)}"
        if not saving.has_local_weights(self.trainer):
            self.skip(f"{unknown}, which is not tried on sharded weights", SaveFailure)
            return
        try:
            DryRun().run(partial(self._run_custom_save, checkpoint=failure.part in _CHECKPOINT_ONLY_PARTS))
        except Unavailable as error:
            same = failure.error in str(error) or (failure.part == "weights" and _STATE_DICT_ERROR.search(str(error)))
            if isinstance(error, UserCodeError) and same:
                self.emit(failure)
            else:
                self.skip(f"{unknown}, which fails in a dry run ({error})", SaveFailure)

    def _run_custom_save(self, *, checkpoint: bool) -> None:
        self._attempt_all([])
        with Patcher() as patcher:
            prepare_for_dry_run(self.trainer, patcher)
            custom_saving.prepare(self.trainer, tempfile.gettempdir(), patcher)
            replaced = replace_tensors(self.trainer.model, custom_saving.shrinker())  # noqa: F841 (a child must not free an accelerator's memory)
            with user_code():
                custom_saving.save(self.trainer, checkpoint=checkpoint)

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
    """Checks the permissions, because a check never writes to the user's folders."""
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
