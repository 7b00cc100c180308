"""Shows each index to a handler on its way into an embedding, a gather or a classification loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from trainguard.compat.torch_.tensors import has_values
from trainguard.inspection.source import running_modules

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
    if not isinstance(index, torch.Tensor) or index.dtype not in (torch.int64, torch.int32):
        return index
    if type(index) is not torch.Tensor or not has_values(index) or limit == 0:
        return index
    outside = (index < (-limit if operation == "gather" else 0)) | (index >= limit)
    if allowed is not None:
        outside &= index != allowed
    wrong = index[outside]
    clamp = handle(Lookup(operation, module, index, limit, int(wrong[0]) if len(wrong) else None))
    return index.masked_fill(outside, 0) if clamp else index


class IndexTrace(TorchFunctionMode):
    def __init__(self, handle: Handler, *, gathers: bool) -> None:
        super().__init__()
        self._handle = handle
        self._gathers = gathers

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if func is functional.embedding and len(args) >= 2:
            args = (self._inspect("embedding", args[0], args[1].shape[0]), *args[1:])
        elif func in (functional.cross_entropy, functional.nll_loss) and len(args) >= 2:
            classes = args[0].shape[1 if args[0].ndim > 1 else 0]
            args = (args[0], self._inspect("loss", args[1], classes, kwargs.get("ignore_index", -100)), *args[2:])
        elif self._gathers and name in ("gather", "index_select") and args:
            size = args[0].shape[args[1] if len(args) > 1 else kwargs["dim"]]
            if len(args) > 2:
                args = (*args[:2], self._inspect("gather", args[2], size), *args[3:])
            else:
                kwargs = {**kwargs, "index": self._inspect("gather", kwargs["index"], size)}
        elif self._gathers and name == "__getitem__" and args[0].ndim:
            first, *rest = args[1] if isinstance(args[1], tuple) and args[1] else (args[1],)
            if isinstance(first, torch.Tensor):
                args = (args[0], (self._inspect("gather", first, args[0].shape[0]), *rest))
        return func(*args, **kwargs)

    def _inspect(self, operation: Operation, index: Any, limit: int, allowed: int | None = None) -> Any:
        return inspect_index(self._handle, operation, next(running_modules(), None), index, limit, allowed)
