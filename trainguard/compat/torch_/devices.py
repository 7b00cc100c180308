"""What differs between accelerators: their random number generators, and the addresses of their tensors."""

import sys
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch.overrides import has_torch_function


def address(tensor: torch.Tensor) -> int:
    """The address of its first element. On XLA `data_ptr` is always 0, so each storage gets an artificial range."""
    return tensor.data_ptr() or (id(tensor.untyped_storage()) << 48) + int(tensor.storage_offset()) * tensor.itemsize


def host_as_default() -> AbstractContextManager[Any]:
    """Creates trainguard's tensors on the CPU, even if the program has made an accelerator the default device."""
    if has_torch_function((None,)):  # A default device is a function mode, and asking for it is slow.
        with suppress(AttributeError):  # torch 2.6 raises it after `set_default_device(None)`.
            if torch.get_default_device().type not in ("cpu", "meta"):
                return torch.device("cpu")
    return nullcontext()


def generators_in_use() -> list[Any]:
    """The global generator of each device, with the methods of `torch.Generator`. It starts no accelerator."""
    found: list[Any] = []
    for name in ("cuda", "xpu", "npu", "mlu", "musa"):
        module: Any = getattr(torch, name, None)
        if module is not None and module.is_initialized():
            found += module.default_generators
    if torch.backends.mps.is_available():
        found.append(torch.mps._get_default_mps_generator())
    if "torch_xla" in sys.modules and sys.modules["torch_xla"]._XLAC._xla_runtime_is_initialized():
        found.append(_XlaGenerator())
    return found


class _XlaGenerator:
    """XLA's state is a seed, from which each step derives the next (torch_xla 2.6)."""

    def __init__(self) -> None:
        model = sys.modules["torch_xla.core.xla_model"]
        self.get_state, self.set_state = model.get_rng_state, model.set_rng_state
        self.manual_seed = model.set_rng_state
