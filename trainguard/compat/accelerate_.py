"""The methods of accelerate that the guard wraps, as it has no hooks for them. Imports no library itself."""

import sys
from collections.abc import Callable
from traceback import walk_stack
from types import ModuleType
from typing import Any

from trainguard.compat.patcher import Patcher

Around = Callable[..., Any]


def wrap_backward(patcher: Patcher, accelerator: Any, around: Around) -> None:
    patcher.wrap(accelerator, "backward", around)


def wrap_prepare(patcher: Patcher, accelerator_module: ModuleType, around: Around) -> None:
    patcher.wrap(accelerator_module.Accelerator, "prepare", around)


def wrap_free_memory(patcher: Patcher, accelerator_module: ModuleType, around: Around) -> None:
    patcher.wrap(accelerator_module.Accelerator, "free_memory", around)


def wrap_loader_iteration(patcher: Patcher, around: Around) -> None:
    """Of all prepared loaders. accelerate must have been imported."""
    module = sys.modules["accelerate.data_loader"]
    for kind in (module.DataLoaderShard, module.DataLoaderDispatcher):
        patcher.wrap(kind, "__iter__", around)


def retries_with_smaller_batches() -> bool:
    """Whether the caller runs under `find_executable_batch_size`."""
    return any(frame.f_globals.get("__name__") == "accelerate.utils.memory" for frame, _ in walk_stack(sys._getframe()))


def active_loader(accelerator: Any) -> Any:
    """The prepared loader that is being read, if there is one."""
    return accelerator.gradient_state.active_dataloader


def own_rows(accelerator: Any, size: int) -> int:
    """How many rows of this rank's batch are no repeats, which accelerate adds so that the ranks end together."""
    state = accelerator.gradient_state
    if accelerator.num_processes == 1 or not getattr(state, "end_of_dataloader", False) or state.remainder <= 0:
        return size
    return int(min(max(state.remainder - accelerator.process_index * size, 0), size))
