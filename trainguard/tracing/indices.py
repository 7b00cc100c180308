"""Shows each index to a handler on its way into an embedding, a gather or a classification loss."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal

import torch
from torch import nn
from torch.nn import functional

from trainguard.compat.torch_.tensors import is_plain
from trainguard.inspection.source import running_modules
from trainguard.tracing.mode import Call, Listener

Operation = Literal["embedding", "loss", "gather"]


@dataclass(frozen=True)
class Lookup:
    operation: Operation
    module: nn.Module | None
    index: torch.Tensor
    limit: int
    bad: int | None
    """The first value outside the range."""


Handler = Callable[[Lookup], bool]
"""Returns whether the index is to be clamped, so that the pass can go on to the point where the ranks agree."""


def inspect_index(
    handle: Handler, operation: Operation, module: nn.Module | None, index: Any, limit: int, allowed: int | None = None
) -> Any:
    """The index that the kernel is to get."""
    if not is_plain(index) or index.dtype not in (torch.int64, torch.int32) or limit == 0:
        return index
    outside = (index < (-limit if operation == "gather" else 0)) | (index >= limit)
    if allowed is not None:
        outside &= index != allowed
    wrong = index[outside]
    clamp = handle(Lookup(operation, module, index, limit, int(wrong[0]) if len(wrong) else None))
    return index.masked_fill(outside, 0) if clamp else index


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
        elif not (self._gathers and args and isinstance(args[0], torch.Tensor) and args[0].ndim) or args[0].is_nested:
            return
        elif call.name in ("gather", "index_select"):
            size = args[0].shape[args[1] if len(args) > 1 else kwargs["dim"]]
            if len(args) > 2:
                call.args = (*args[:2], self._inspect("gather", args[2], size), *args[3:])
            else:
                call.kwargs = {**kwargs, "index": self._inspect("gather", kwargs["index"], size)}
        elif call.name == "__getitem__":
            indices = list(args[1]) if isinstance(args[1], tuple) and args[1] else [args[1]]
            for axis, index in enumerate(takewhile(_takes_one_axis, indices[: args[0].ndim])):
                if isinstance(index, torch.Tensor):
                    indices[axis] = self._inspect("gather", index, args[0].shape[axis])
                    call.args = (args[0], tuple(indices))

    def _inspect(self, operation: Operation, index: Any, limit: int, allowed: int | None = None) -> Any:
        return inspect_index(self._handle, operation, next(running_modules(), None), index, limit, allowed)
