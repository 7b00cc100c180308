"""Passes each index to a handler before it reaches an embedding, a gather or a classification loss."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any, Literal

import torch
from torch import nn
from torch.nn import functional

from trainguard.compat.torch_.tensors import is_plain
from trainguard.inspection.source import running_modules
from trainguard.tracing.mode import Call, Listener

Operation = Literal["embedding", "loss", "gather"]
_ALONG_AN_AXIS = ("gather", "index_select", "scatter", "scatter_add", "scatter_reduce", "index_add")


@dataclass(frozen=True)
class Lookup:
    operation: Operation
    module: nn.Module | None
    index: torch.Tensor
    limit: int
    bad: int | None
    """The first value outside the range."""
    lowest: int = 0
    ignored: int | None = None


Handler = Callable[[Lookup], bool]
"""Returns whether to clamp the index, so that the pass can continue until the ranks next synchronize."""


def inspect_index(
    handle: Handler,
    operation: Operation,
    module: nn.Module | None,
    index: Any,
    limit: int,
    allowed: int | None = None,
    *,
    lowest: int = 0,
) -> Any:
    """Returns the index to pass to the kernel. It is checked on the host, which uses no device memory."""
    if not is_plain(index) or index.dtype not in (torch.int64, torch.int32) or limit == 0:
        return index
    unexpanded = index[tuple(slice(None if stride else 1) for stride in index.stride())]
    values = unexpanded.to("cpu")
    outside = (values < lowest) | (values >= limit)
    if allowed is not None:
        outside &= values != allowed
    bad = int(values[outside][0]) if outside.any() else None
    clamp = handle(Lookup(operation, module, index, limit, bad, lowest, allowed))
    return index.masked_fill(outside.to(index.device), 0) if clamp else index


def _takes_one_axis(index: Any) -> bool:
    return type(index) in (int, slice) or (
        isinstance(index, torch.Tensor) and index.dtype in (torch.int64, torch.int32)
    )


class IndexTrace(Listener):
    def __init__(self, handle: Handler, *, gathers: bool) -> None:
        self._handle, self._gathers = handle, gathers

    def before(self, call: Call) -> None:
        args, kwargs = call.args, call.kwargs
        if call.function is functional.embedding and len(args) >= 2:
            call.args = (self._inspect("embedding", args[0], args[1].shape[0]), *args[1:])
        elif call.function in (functional.cross_entropy, functional.nll_loss) and len(args) >= 2 and args[0].ndim:
            classes = args[0].shape[1 if args[0].ndim > 1 else 0]
            call.args = (args[0], self._inspect("loss", args[1], classes, kwargs.get("ignore_index", -100)), *args[2:])
        elif not (self._gathers and args and isinstance(args[0], torch.Tensor)) or args[0].is_nested:
            return
        elif call.name == "one_hot":
            if (classes := args[1] if len(args) > 1 else kwargs.get("num_classes", -1)) > 0:
                call.args = (self._inspect("gather", args[0], int(classes)), *args[1:])
        elif not (args[0].ndim and args[0].numel()):
            return
        elif call.name.removesuffix("_") in _ALONG_AN_AXIS:
            if type(axis := args[1] if len(args) > 1 else kwargs.get("dim")) is int:
                self._inspect_argument(call, 2, "index", axis, wraps=False)
        elif call.name == "take_along_dim":
            if type(axis := args[2] if len(args) > 2 else kwargs.get("dim")) is int:
                self._inspect_argument(call, 1, "indices", axis, wraps=True)
        elif call.name in ("__getitem__", "__setitem__"):
            indices = list(args[1]) if isinstance(args[1], tuple) and args[1] else [args[1]]
            if any(isinstance(index, torch.Tensor) and not index.numel() for index in indices):
                return
            for axis, index in enumerate(takewhile(_takes_one_axis, indices[: args[0].ndim])):
                if isinstance(index, torch.Tensor):
                    size = args[0].shape[axis]
                    indices[axis] = self._inspect("gather", index, size, lowest=-size)
                    call.args = (args[0], tuple(indices), *args[2:])

    def _inspect_argument(self, call: Call, place: int, name: str, axis: int, *, wraps: bool) -> None:
        args = call.args
        if not -args[0].ndim <= axis < args[0].ndim:
            return
        size = args[0].shape[axis]
        inspect = partial(self._inspect, "gather", limit=size, lowest=-size if wraps else 0)
        if len(args) > place:
            call.args = (*args[:place], inspect(args[place]), *args[place + 1 :])
        elif name in call.kwargs:
            call.kwargs = {**call.kwargs, name: inspect(call.kwargs[name])}

    def _inspect(
        self, operation: Operation, index: Any, limit: int, allowed: int | None = None, lowest: int = 0
    ) -> Any:
        module = next(running_modules(), None)
        return inspect_index(self._handle, operation, module, index, limit, allowed, lowest=lowest)
