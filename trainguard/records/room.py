"""How much of its devices' memory a run leaves unused between two steps."""

from typing import Any

import torch


class Room:
    """Make it after a training step, as the program may reset torch's peak later. Reading these waits for no device."""

    def __init__(self, devices: set[torch.device]) -> None:
        self._peaks = {device: _api(device).max_memory_allocated(device) for device in devices if _api(device)}

    def holds(self, size: int) -> bool:
        """Whether so many more bytes are free on each device, and stay below the run's own peak."""
        return all(size <= min(self._below_peak(device), _free(device)) for device in self._peaks)

    def holds_a_step(self) -> bool:
        return all(self._below_peak(device) <= _free(device) for device in self._peaks)

    def _below_peak(self, device: torch.device) -> int:
        peak = max(self._peaks[device], _api(device).max_memory_allocated(device))
        return int(peak - _api(device).memory_allocated(device))


def _api(device: torch.device) -> Any:
    """None for a device that keeps no such counts, such as the CPU and MPS."""
    module = getattr(torch, device.type, None)
    return module if hasattr(module, "max_memory_allocated") and hasattr(module, "mem_get_info") else None


def _free(device: torch.device) -> int:
    api = _api(device)
    return int(api.mem_get_info(device)[0] + api.memory_reserved(device) - api.memory_allocated(device))
