"""Whether an output folder can take a run's checkpoints."""

import os
import shutil
import sys
import tempfile
from math import ceil, prod
from pathlib import Path
from typing import Any

from trainguard.compat.models import full_shape, unwrapped
from trainguard.compat.transformers_.saving import saved_adapters
from trainguard.facts.run import DiskRoom


def unwritable(folder: Path) -> str | None:
    """Why nothing can be written there. Creates no folder, and leaves no file."""
    try:
        existing = _nearest(folder)
        tempfile.TemporaryFile(dir=existing).close()
    except (OSError, ValueError) as error:
        return f"{folder} ({getattr(error, 'strerror', None) or error})"
    return None


def disk_room(trainer: Any, *, live: bool) -> DiskRoom | None:
    args, model = trainer.args, unwrapped(trainer.model)
    usage = shutil.disk_usage(_nearest(Path(args.output_dir)))
    if not usage.total:
        return None  # Object stores that are mounted as folders report no size.
    sizes = [(prod(full_shape(p)) * p.element_size(), p.requires_grad) for p in model.parameters()]
    trained = sum(size for size, trains in sizes if trains)
    size = trained if saved_adapters(model) else sum(size for size, _ in sizes)
    optim = str(getattr(args.optim, "value", args.optim))
    if (
        args.save_strategy != "no"
        and not args.save_only_model
        and optim.startswith("adamw_torch")
        and "bit" not in optim
    ):
        size += 2 * trained  # Adam's moments. Other optimizers keep less, and are left out.
    count = _saves(trainer, live=live)
    if args.save_total_limit:
        # The oldest is deleted only once the newest is written.
        present = len(list(Path(args.output_dir).glob("checkpoint-*")))
        count = min(count, max(args.save_total_limit + 1 - present, 1))
    return DiskRoom(str(args.output_dir), usage.free, size, count, live)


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


def _nearest(folder: Path) -> Path:
    folder = folder.absolute()
    return next(path for path in (folder, *folder.parents) if os.path.lexists(path))
