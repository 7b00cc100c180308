"""Traces a forward pass's views and reshapes, and remembers which operation made each tensor non-contiguous."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from trainguard.checks.layout.facts import strides
from trainguard.compat.torch_.tensors import tensors_in
from trainguard.core.facts.forward import IllegalView, StrideOrigin
from trainguard.inspection.source import caller, causes, raised_at, running_modules
from trainguard.tracing.mode import Call, ModelListener

VIEWS = frozenset({"view", "view_as"})
RESHAPES = VIEWS | {"reshape", "reshape_as", "flatten", "unflatten"}
# The operations that reorder a tensor's memory or leave gaps in it. Others only pass such strides on.
_STRIDE_OPERATIONS = frozenset(
    {"transpose", "permute", "t", "__get__", "swapaxes", "swapdims", "movedim", "moveaxis"}
    | {"split", "split_with_sizes", "tensor_split", "chunk", "unbind", "narrow", "select", "__getitem__"}
    | {"expand", "expand_as", "broadcast_to", "unfold", "diagonal", "as_strided"}
)
_NAMES = {"__getitem__": "slicing", "__get__": "transpose"}
_VIEW_ERRORS = ("view size is not compatible", "Cannot view a tensor with shape")


def _view_target(call: Call) -> tuple[int, ...] | None:
    """The shape that a view asks for; None for a view as another dtype."""
    wanted = call.args[1:] or tuple(call.kwargs.values())
    if call.name.endswith("_as"):
        return tuple(wanted[0].shape)
    sizes = wanted[0] if len(wanted) == 1 and isinstance(wanted[0], list | tuple) else wanted
    return None if any(isinstance(size, torch.dtype) for size in sizes) else tuple(map(int, sizes))


def is_view_error(error: BaseException) -> bool:
    return any(text in str(cause) for cause in causes(error) for text in _VIEW_ERRORS)


def untraced_view(error: BaseException) -> IllegalView:
    return IllegalView(module=None, location=raised_at(error))


class ViewTrace(ModelListener):
    def __init__(self, paths: Mapping[nn.Module, str]) -> None:
        super().__init__(paths)
        self._origins = WeakIdKeyDictionary()
        self._with_softmax: set[nn.Module] = set()
        self.reshapes: Counter[str] = Counter()
        """How many legal views and reshapes each module made, its children's included, by its path."""
        self.attending: set[str] = set()
        """Modules that were seen to compute attention: a fused kernel, or a softmax and then a matrix product."""

    def after(self, call: Call) -> None:
        name = call.name
        if name in RESHAPES:
            self.reshapes.update(self.paths[module] for module in running_modules() if module in self.paths)
        elif "attention" in name or name in ("softmax", "matmul", "__matmul__", "bmm", "einsum"):
            self._note_attention(name, call.args)
        for output in tensors_in(call.result):
            if _is_strided(output) and output not in self._origins:
                origins = () if name in _STRIDE_OPERATIONS else map(self._origins.get, tensors_in(call.args))
                inherited = next(filter(None, origins), None)
                self._origins[output] = inherited or StrideOrigin(_NAMES.get(name, name), caller())

    def failed(self, call: Call, error: Exception) -> None:
        if call.name in VIEWS and is_view_error(error):
            self._failure = error, self._illegal(call.args[0], _view_target(call))

    def _illegal(self, tensor: torch.Tensor, target: tuple[int, ...] | None) -> IllegalView | None:
        resolved = None if target is None else strides.resolve_shape(tensor.numel(), target)
        if resolved is None or not strides.unmergeable(tensor.shape, tensor.stride(), resolved):
            return None
        origin = self._origins.get(tensor)
        return IllegalView(self.running_path(), caller(), tuple(tensor.shape), tensor.stride(), resolved, origin)

    def _note_attention(self, name: str, args: tuple[Any, ...]) -> None:
        owner = next((m for m in running_modules() if next(m.parameters(), None) is not None), None)
        if owner not in self.paths or owner is None:
            return
        if name == "softmax" and args and args[0].ndim >= 3:
            self._with_softmax.add(owner)
        elif "attention" in name or (name != "softmax" and owner in self._with_softmax):
            self.attending.add(self.paths[owner])


def _is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_contiguous()
