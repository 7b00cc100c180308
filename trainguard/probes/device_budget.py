"""Keeps a pass on an accelerator below the peak of memory that the run has already reached there."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch

from trainguard.compat.torch_.tensors import TorchDispatchMode, tensors_in, tree_map_only
from trainguard.isolation.dry_run import Unavailable

_MARGIN = 2
"""A kernel may take as much again as its results while it runs."""
_BLOCK = 512


class BelowThePeak(TorchDispatchMode):
    """Raises `Unavailable` before an operator whose results might raise the peak, or not fit into the free memory."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        super().__init__()
        self._limits = {device: _limit(device) for device in devices if device.type not in ("cpu", "meta")}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if needed := _MARGIN * _new_bytes(func, args, kwargs):
            devices = {kwargs.get("device"), *(tensor.device for tensor in tensors_in(args))} & self._limits.keys()
            for device in devices or self._limits:
                if torch.get_device_module(device).memory_allocated(device) + needed > self._limits[device]:
                    raise Unavailable(f"it would raise the peak of memory on {device}, or that is nearly full")
        return func(*args, **kwargs)


def _limit(device: torch.device) -> int:
    module = torch.get_device_module(device) if hasattr(torch, device.type) else None
    if not all(hasattr(module, name) for name in ("max_memory_allocated", "mem_get_info")):
        raise Unavailable(f"it is not known how much memory {device} has free")
    memory: Any = module
    return min(memory.max_memory_allocated(device), memory.memory_reserved(device) + memory.mem_get_info(device)[0])


def _new_bytes(func: Any, args: Any, kwargs: Any) -> int:
    if all(result.alias_info is not None for result in func._schema.returns):
        return 0
    results = (args, kwargs)  # The guess for an operator that needs values to tell.
    with suppress(Exception):
        shapes, options = tree_map_only(torch.Tensor, lambda it: torch.empty_like(it, device="meta"), (args, kwargs))
        results = func(*shapes, **options | ({"device": "meta"} if "device" in options else {}))
    return sum(tensor.nbytes + _BLOCK for tensor in tensors_in(results))
