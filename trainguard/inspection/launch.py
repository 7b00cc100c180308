"""Reads how the processes were launched, and the settings that must be equal on all ranks."""

import os
from collections.abc import Sized
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from trainguard.checks.ranks.facts import Launch
from trainguard.compat.models import is_sharded
from trainguard.compat.parallelism import strategy


def read_launch(accelerator: Any, model: Any, trainer: Any | None) -> Launch:
    size = os.environ.get("WORLD_SIZE", "")
    launched = int(size) if size.isdecimal() and "RANK" in os.environ else 1
    # A loop may set up its own process group, which accelerate then knows nothing of.
    own_group = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    kind = strategy(accelerator)
    asked = None
    if kind not in ("FSDP", "DEEPSPEED", "XLA"):
        asked = next((name for name in ("FSDP", "DeepSpeed") if _asks_for(name, trainer, launched)), None)
    return Launch(
        launched,
        "TORCHELASTIC_RUN_ID" in os.environ,
        max(accelerator.num_processes, own_group),
        asked if asked and not is_sharded(model) else None,
        "not distributed" if kind == "NO" else kind,
    )


def _asks_for(name: str, trainer: Any | None, launched: int) -> bool:
    if trainer is not None and getattr(trainer.args, name.lower(), None):
        return True
    # Without a launcher, the variable is left over from earlier training arguments.
    return launched > 1 and os.environ.get(f"ACCELERATE_USE_{name.upper()}", "").lower() == "true"


def read_plan(accelerator: Any, trainer: Any | None, loader: Any | None) -> dict[str, Any]:
    plan = {"mixed precision": str(accelerator.mixed_precision)}
    if trainer is not None:
        names = ("per_device_train_batch_size", "gradient_accumulation_steps", "learning_rate")
        steps = trainer.state.max_steps - trainer.state.global_step
        return plan | {"remaining steps": steps} | {name: getattr(trainer.args, name) for name in names}
    plan["gradient_accumulation_steps"] = accelerator.gradient_accumulation_steps
    return plan if (length := loader_length(loader)) is None else plan | {"batches in an epoch": length}


def loader_length(loader: Any) -> int | None:
    if isinstance(loader, Sized):
        with suppress(TypeError):  # The loader of an iterable dataset has `__len__`, but it raises.
            return len(loader)
    return None
