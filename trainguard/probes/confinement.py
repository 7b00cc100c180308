"""Keeps a pass on real weights from changing them, and from waiting for ranks that are not probing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_WRITERS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__")
_COLLECTIVES = ("torch.distributed.distributed_c10d", "torch._ops.c10d", "torch._ops._c10d_functional")


class Unprobeable(Exception):
    """The model cannot be run, or not in a way that can be followed."""


class _Confinement(TorchFunctionMode):
    def __init__(self, weights: dict[int, list[torch.Tensor]]) -> None:
        super().__init__()
        self._weights = weights
        self.saved: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if (getattr(func, "__module__", None) or "").startswith(_COLLECTIVES):
            raise Unprobeable(f"its forward pass calls the collective {name}")
        if name in _WRITERS or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_"):
            target = args[0] if args else (kwargs or {}).get("tensor")
            self.saved += [(weight, weight.clone()) for weight in self._weights.pop(_memory(target), ())]
        return func(*args, **(kwargs or {}))


@contextmanager
def confined(model: nn.Module) -> Iterator[None]:
    """Refuses collectives, and undoes writes to weights, which some layers clamp or rescale as they run."""
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise Unprobeable("it has lazy modules, which a probe would initialise")
    data = [(weight, weight.data) for weight in model.parameters()]
    by_memory: dict[int, list[torch.Tensor]] = {}
    for _, original in data:
        if address := _memory(original):
            by_memory.setdefault(address, []).append(original)
    mode = _Confinement(by_memory)
    try:
        with mode:
            yield
    finally:
        for memory, values in mode.saved:
            memory.copy_(values)
        for weight, original in data:
            if _memory(weight) != _memory(original):
                weight.data = original


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """No weight gets a gradient, even from a reversible layer that calls `backward` inside its own backward pass."""
    flags = [(weight, weight.requires_grad) for weight in model.parameters()]
    try:
        for weight, _ in flags:
            weight.requires_grad = False
        yield
    finally:
        for weight, flag in flags:
            weight.requires_grad = flag


def _memory(tensor: Any) -> int:
    """Where a plain tensor's storage begins, or 0."""
    if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return 0
    try:
        return tensor.untyped_storage().data_ptr()
    except (NotImplementedError, RuntimeError):  # Inside `vmap`, which builds attention masks, there is none.
        return 0
