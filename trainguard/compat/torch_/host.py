"""Lets code that names an accelerator run on the CPU, in a forked child that cannot use one (torch 2.6 to 2.13)."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainguard.compat.patcher import Patcher

_MOVES = (Tensor.cuda, Tensor.xpu, Tensor.pin_memory)


def is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu or tensor.is_meta


@contextmanager
def cpu_as_device(copies: Mapping[int, Tensor]) -> Iterator[None]:
    """Maps every device to the CPU, also for autocast. `copies` replace the device's tensors, by their ids."""
    mode = _OnHost(copies)

    def in_the_mode(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with mode:  # A checkpoint runs its layer again, inside a call that the mode has already passed on.
            return original(*args, **kwargs)

    torch.set_default_device("cpu")  # After `None`, torch 2.6's `get_default_device` raises.
    with Patcher() as patcher, mode:
        patcher.set(torch.cuda, "is_available", lambda: False)
        patcher.set(torch.cuda, "current_device", lambda: 0)
        for name in ("synchronize", "empty_cache"):
            patcher.set(torch.cuda, name, lambda *_, **__: None)
        patcher.wrap(torch.autocast, "__init__", _new_autocast)
        patcher.wrap(torch.autocast, "__enter__", _enter_autocast)
        patcher.wrap(torch.autograd, "_engine_run_backward", in_the_mode)
        yield


def _new_autocast(original: Callable[..., None], self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
    original(self, "cpu", *args, **kwargs)


def _enter_autocast(original: Callable[[Any], Any], self: Any) -> Any:
    self.device = "cpu"  # Accelerate created its autocast before the fork.
    return original(self)


class _OnHost(TorchFunctionMode):
    def __init__(self, copies: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._copies = copies

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = self._copied(args), {name: self._copied(value) for name, value in (kwargs or {}).items()}
        if func in _MOVES:
            return args[0]
        if "device" in kwargs:
            kwargs["device"] = _on_host(kwargs["device"])
        if func is Tensor.to and len(args) > 1:
            args = (args[0], _on_host(args[1]), *args[2:])
        return func(*args, **kwargs)

    def _copied(self, value: Any) -> Any:
        if self._copies and type(value) in (tuple, list):
            return type(value)(map(self._copied, value))
        return self._copies.get(id(value), value)


def _on_host(device: Any) -> Any:
    return "cpu" if type(device) in (int, str, torch.device) and str(device) != "meta" else device
