"""Measures how much device memory a run leaves unused, and keeps a pass within that amount."""

from contextlib import suppress
from typing import Any

import torch

from trainguard.compat.torch_.tensors import TorchDispatchMode, tensors_in, tree_map_only
from trainguard.isolation.dry_run import Unavailable

_SAFETY_FACTOR = 2
"""While it runs, a kernel may use twice the memory of its results."""
_ALLOCATION_BYTES = 512


class FreeMemory:
    """Create it after a training step, as the program may reset torch's peak later. It never syncs with a device."""

    def __init__(self, devices: set[torch.device]) -> None:
        self._peaks = {device: _api(device).max_memory_allocated(device) for device in devices if _api(device)}

    def fits(self, size: int) -> bool:
        """Whether this many more bytes are free on each device, and stay below the run's peak."""
        return all(size <= min(self._below_peak(device), _free(device)) for device in self._peaks)

    def fits_a_step(self) -> bool:
        return all(self._below_peak(device) <= _free(device) for device in self._peaks)

    def _below_peak(self, device: torch.device) -> int:
        peak = max(self._peaks[device], _api(device).max_memory_allocated(device))
        return int(peak - _api(device).memory_allocated(device))


class WithinPeakMemory(TorchDispatchMode):
    """Raises `Unavailable` before an operator whose results might raise the peak, or not fit into the free memory."""

    def __init__(self, devices: set[torch.device]) -> None:
        super().__init__()
        used = {device for device in devices if device.type not in ("cpu", "meta")}
        if not all(map(_api, used)):
            raise Unavailable("it is not known how much memory the device has free")
        self._free_memory = {device: FreeMemory({device}) for device in used}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if needed := _SAFETY_FACTOR * _new_bytes(func, args, kwargs):
            named = {kwargs.get("device"), *(tensor.device for tensor in tensors_in(args))} & self._free_memory.keys()
            if not all(self._free_memory[device].fits(needed) for device in named or self._free_memory):
                raise Unavailable("it would increase the peak memory use, or the device is nearly full")
        return func(*args, **kwargs)


def _new_bytes(func: Any, args: Any, kwargs: Any) -> int:
    if all(result.alias_info is not None for result in func._schema.returns):
        return 0
    results = (args, kwargs)  # The estimate for an operator whose result size depends on values.
    with suppress(Exception):
        shapes, options = tree_map_only(torch.Tensor, lambda it: torch.empty_like(it, device="meta"), (args, kwargs))
        results = func(*shapes, **options | ({"device": "meta"} if "device" in options else {}))
    return sum(tensor.nbytes + _ALLOCATION_BYTES for tensor in tensors_in(results))


def _api(device: torch.device) -> Any:
    """None for a device that keeps no such counts, such as the CPU and MPS."""
    module = getattr(torch, device.type, None)
    return module if hasattr(module, "max_memory_allocated") and hasattr(module, "mem_get_info") else None


def free_bytes(device: torch.device) -> int | None:
    """What this process can still allocate there. None for a device that keeps no such count."""
    return _free(device) if _api(device) else None


def _free(device: torch.device) -> int:
    api = _api(device)
    return int(api.mem_get_info(device)[0] + api.memory_reserved(device) - api.memory_allocated(device))
