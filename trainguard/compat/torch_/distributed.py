"""Private parts of torch.distributed, as of 2.6 to 2.13."""

from contextlib import suppress
from datetime import timedelta
from types import FrameType
from typing import Any

import torch.distributed as dist

_SAVERS = {
    "transformers": ("_save_checkpoint", "save_model", "save_pretrained", "on_save", "push_to_hub"),
    "accelerate": ("save", "save_state", "save_model"),
    "peft": ("save_pretrained",),
    "safetensors": ("save_file", "save_model"),
    "torch": ("save",),
}


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def default_timeout() -> timedelta:
    """The timeout of the default process group, which trainguard's side group uses too."""
    group: Any = dist.group.WORLD
    try:
        return timedelta(seconds=group._get_backend(group._device_types[0]).options._timeout.total_seconds())
    except (AttributeError, IndexError, RuntimeError):
        return timedelta(minutes=30)


def gloo_group(store: Any, rank: int, size: int, seconds: float) -> Any:
    """Unlike `new_group`, this does not register the group with torch, or advance its group counter."""
    return dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=seconds))


def collectives_begun() -> int:
    """How many collectives this rank has entered, on all its groups. The backends count them anyway."""
    count = 0
    for group in list(dist.distributed_c10d._world.pg_map):
        with suppress(AttributeError, RuntimeError):  # Not every backend counts.
            if group.size() > 1:
                count += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return count


def writes_checkpoint(frame: FrameType) -> bool:
    """Whether this is a call that saves, in the libraries as of transformers 5 and accelerate 1."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return frame.f_code.co_name in _SAVERS.get(package, ())
