"""Tensors with shapes and no values, and the mode that runs operators on them and records each result in a ledger.

torch's fake tensors take several times as long per operator, and cannot return a number for a loss. Here the
shapes of a result come from the meta device once, and then from a cache, as the layers of a model repeat themselves.
Ids and masks keep their values, since a model branches on them. This is only for a dry run.
"""

import sys
from math import prod
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from trainguard.compat.torch_.graph import backward_number
from trainguard.compat.torch_.tensors import TorchDispatchMode, tree_map_only, without_dispatch, wrapper_tensor
from trainguard.memory.ledger import Block, Ledger

aten = torch.ops.aten
_MAX_REAL_FLOATS, _MAX_REAL_INTEGERS = 1 << 16, 1 << 20


class Counted(Tensor):
    block: Block
    layout_key: tuple[Any, ...]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return Counting.current.__torch_dispatch__(func, types, args, kwargs)

    def tolist(self) -> Any:
        return torch.ones(self.shape, dtype=self.dtype).tolist()

    def data_ptr(self) -> int:
        raise RuntimeError("a custom kernel needs a tensor's real memory")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor(shape={tuple(self.shape)})"


class _Result(NamedTuple):
    layout_key: tuple[Any, ...]
    """Shape, strides and dtype."""
    size: int
    viewed: int | None
    """The index of the tensor argument whose memory it shares."""


def counted(layout_key: tuple[Any, ...], block: Block) -> Counted:
    tensor = wrapper_tensor(Counted, *layout_key)
    tensor.block, tensor.layout_key = block, layout_key
    return tensor


def empty(shape: Any, dtype: torch.dtype, size: int | None = None) -> Counted:
    """`size` overrides the number of bytes that the shape and dtype imply."""
    strides = tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))
    size = prod(shape) * dtype.itemsize if size is None else size
    return counted((tuple(shape), strides, dtype), Counting.current.ledger.allocate(size))


def allocate_next_to(tensor: Tensor) -> None:
    """Allocates the next blocks on this tensor's device."""
    if (ledger := Counting.current.ledger).is_spread and type(tensor) is Counted:
        ledger.device = max(ledger.devices[tensor.block.number], 0)


def block_of(tensor: Tensor) -> Block | None:
    return tensor.block if type(tensor) is Counted else getattr(tensor.untyped_storage(), "counted_block", None)


class Counting(TorchDispatchMode):
    current: ClassVar["Counting"]

    def __init__(self, ledger: Ledger, largest_input: int) -> None:
        super().__init__()
        Counting.current, self.ledger = self, ledger
        self._max_real_integers = max(_MAX_REAL_INTEGERS, 2 * largest_input)
        self._results: dict[Any, Any] = {}
        self._writes: dict[Any, bool] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled here, and the wrapper that keeps the compiler out is slow.

    def enter(self, tensor: Tensor) -> None:
        """A tensor with values takes memory too."""
        if block_of(tensor) is None:
            storage: Any = tensor.untyped_storage()
            storage.counted_block = self.ledger.allocate(storage.nbytes())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tensors = kwargs or {}, list[Tensor]()
        key = func, _signature(args, tensors), _signature(kwargs.items(), tensors) if kwargs else ()
        has_values = Counted not in map(type, tensors)
        if (writes := self._writes.get(func)) is None:
            writes = self._writes[func] = func._schema.is_mutable
        if writes:
            return func(*args, **kwargs) if has_values else _in_place(func, args, kwargs)
        if has_values:
            return self._with_values(key, func, args, kwargs, tensors)
        if self.ledger.is_spread:
            allocate_next_to(next(each for each in tensors if type(each) is Counted))
        if (special := _SPECIAL.get(func)) is not None and (result := special(*args, **kwargs)) is not None:
            return result
        if (results := self._results.get(key)) is None:
            results = self._results[key] = _infer(func, args, kwargs)
        return self._make(results, tensors)

    def _make(self, results: Any, tensors: list[Tensor]) -> Any:
        if type(results) is _Result:
            viewed = None if results.viewed is None else block_of(tensors[results.viewed])
            return counted(results.layout_key, viewed or self.ledger.allocate(results.size))
        if isinstance(results, tuple | list):
            made = []
            for place, each in enumerate(results):
                if place < len(tensors):  # A `foreach` operator takes tensors of several devices.
                    allocate_next_to(tensors[place])
                made.append(self._make(each, tensors))
            return type(results)(made)
        return results

    def _with_values(self, key: Any, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        if key not in self._results:
            try:
                self._results[key] = _infer(func, args, kwargs)
            except Exception:  # The shape of its result depends on the values.
                self._results[key] = None
        if type(results := self._results[key]) is _Result and results.viewed is None:
            shape, _, dtype = results.layout_key
            if prod(shape) > (_MAX_REAL_FLOATS if dtype.is_floating_point else self._max_real_integers):
                return self._make(results, tensors)
        result = func(*args, **kwargs)
        for each in result if isinstance(result, tuple | list) else [result]:
            if type(each) is Tensor and each.layout is torch.strided:
                self.enter(each)
        return result


def _signature(values: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    """What decides the shapes of a result. The tensors among the values are collected on the way."""
    parts = []
    for value in values:
        if (kind := type(value)) is Counted:
            tensors.append(value)
            parts.append(value.layout_key)
        elif kind is list or kind is tuple:
            parts.append(_signature(value, tensors))
        elif isinstance(value, Tensor):
            tensors.append(value)
            parts.append((value.shape, value.stride(), value.dtype))
        else:
            parts.append(value)
    return tuple(parts)


def _infer(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    storages = []

    def on_meta(tensor: Tensor) -> Tensor:
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        storages.append(meta.untyped_storage())
        return meta

    def describe(tensor: Tensor) -> _Result:
        storage = tensor.untyped_storage()
        viewed = next((place for place, other in enumerate(storages) if other is storage), None)
        return _Result((tuple(tensor.shape), tensor.stride(), tensor.dtype), storage.nbytes(), viewed)

    args, kwargs = tree_map_only(Tensor, on_meta, (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = torch.device("meta")
    elif not storages:
        raise LookupError("it would run for real")
    return tree_map_only(Tensor, describe, func(*args, **kwargs))


def _in_place(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """It takes no memory, and a tensor with values keeps those that it has."""
    schema = func._schema
    if torch.Tag.inplace_view in func.tags and type(tensor := args[0]) is Counted:
        layout_key = _infer(func, args, kwargs).layout_key
        with without_dispatch():
            tensor.as_strided_(*layout_key[:2])
        tensor.layout_key = layout_key
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    written = [given.get(each.name) for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    if any(result.alias_info is None for result in schema.returns):
        return Counting.current._make(_infer(func, args, kwargs), _tensors_of(args, kwargs))
    return None if not schema.returns else written[0] if len(schema.returns) == 1 else tuple(written)


def _tensors_of(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    tensors: list[Tensor] = []
    _signature((args, list(kwargs.values())), tensors)
    return tensors


def _number(tensor: Tensor) -> bool | int | float:
    return False if tensor.dtype is torch.bool else 1.0 if tensor.is_floating_point() else 1


def _index(tensor: Tensor, indices: list[Tensor | None]) -> Tensor | None:
    """A mask without values selects everything."""
    if not any(index is not None and index.dtype is torch.bool for index in indices):
        return None
    plain: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype is not torch.bool:
            plain.append(index)
        else:
            count = index.numel() if type(index) is Counted else int(index.sum())
            plain += [empty((count,), torch.int64, 0)] * index.ndim
    return Counting.current.__torch_dispatch__(aten.index.Tensor, (), (tensor, plain))


def _top(tensor: Tensor, k: int, dim: int = -1, *_: Any) -> tuple[Tensor, Tensor] | None:
    """A router's choices are spread evenly, and have values, because a model may use them to loop over its experts."""
    shape = (*tensor.shape[:-1], k)
    if dim not in (-1, tensor.ndim - 1) or prod(shape) > _MAX_REAL_FLOATS:
        return None
    Counting.current.enter(choices := (torch.arange(prod(shape)) % tensor.shape[-1]).view(shape))
    return empty(shape, tensor.dtype), choices


def _grouped_product(
    first: Tensor, second: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Tensor:
    """The meta device takes only bfloat16 here."""
    groups = (len(offs) if first.ndim == 2 else len(first),) if first.ndim == second.ndim else ()
    return empty((*groups, first.shape[-2], second.shape[-1]), out_dtype or first.dtype)


def _into_gradient(first: Tensor, *_: Any, **__: Any) -> Tensor | None:
    """Autograd writes in place to a gradient that nothing else views, except under a mode such as this one."""
    is_sole = type(first) is Counted and sys.getrefcount(first.block) == 2 and first.is_contiguous()
    if is_sole and not torch.is_grad_enabled() and backward_number() >= 0:
        return counted(first.layout_key, first.block)  # type: ignore[attr-defined]
    return None


def _sum_of_gradients(first: Tensor, second: Any, **_: Any) -> Tensor | None:
    are_alike = type(first) is Counted and type(second) is Counted and first.layout_key[::2] == second.layout_key[::2]
    return _into_gradient(first) if are_alike else None


def _ctc_loss(scores: Tensor, targets: Tensor, _: Tensor, lengths: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    """The meta device does not implement it."""
    frames, rows, _classes = scores.shape
    return empty((rows,), scores.dtype), empty((rows, frames, 2 * int(lengths.max()) + 1), scores.dtype)


_SPECIAL: dict[Any, Any] = {
    aten._local_scalar_dense.default: _number,
    aten.equal.default: lambda *_: True,
    aten.allclose.default: lambda *_, **__: True,
    aten.index.Tensor: _index,
    aten.nonzero.default: lambda tensor: empty((tensor.numel(), tensor.ndim), torch.int64),
    aten.masked_select.default: lambda tensor, mask: empty((tensor.numel(),), tensor.dtype),
    aten.topk.default: _top,
    aten._ctc_loss.Tensor: _ctc_loss,
    aten._ctc_loss_backward.Tensor: lambda _, scores, *rest: empty(scores.shape, scores.dtype),
    aten.add.Tensor: _sum_of_gradients,
    **dict.fromkeys((aten.scatter_add.default, aten.index_add.default, aten.index_put.default), _into_gradient),
    **({aten._grouped_mm.default: _grouped_product} if hasattr(aten, "_grouped_mm") else {}),
}
