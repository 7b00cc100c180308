"""Moves a small tensor to the host without waiting, so that it holds no device memory until it is read."""

import torch


class HostCopy:
    """A device without streams, such as MPS or XLA, keeps a copy instead, which is best read with other values."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._arrived = None
        if has_streams(tensor):
            self._tensor, module = tensor.to("cpu", non_blocking=True), torch.get_device_module(tensor.device)
            self._arrived = module.Event()
            self._arrived.record(module.current_stream(tensor.device))
        else:
            self._tensor = tensor.clone()

    def get(self) -> torch.Tensor:
        """After any later read from the same stream, this waits for nothing."""
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._tensor


def has_streams(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu and hasattr(getattr(torch, tensor.device.type, None), "current_stream")
