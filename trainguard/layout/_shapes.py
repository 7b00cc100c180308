"""Questions about shapes and strides: a view, a raw buffer, and a linear layer's result."""

import operator
from collections.abc import Sequence
from math import prod

import torch

from trainguard.facts import strides
from trainguard.facts.layout import LinearCall, Shape
from trainguard.inspection.source import caller
from trainguard.layout._listener import raise_for


def explain_view(tensor: torch.Tensor, shape: Sequence[int] | int) -> str | None:
    """`None` if `tensor.view(shape)` is legal, else the explanation. Never copies."""
    target = (shape,) if isinstance(shape, int) else tuple(map(int, shape))
    reason = strides.explain(tensor.shape, tensor.stride(), target)
    if reason is None or strides.resolve_shape(tensor.numel(), target) is None:
        return reason
    return f"{reason}. Use .reshape(...), or call .contiguous() first."


def canonical_strides(tensor: torch.Tensor) -> torch.Tensor:
    """The same values with textbook C strides, size-1 dimensions included.

    `contiguous()` ignores the stride of a size-1 dimension, and consumers of raw buffers do not. Copies only if the
    memory is not already in that order, or does not hold the values: a lazy conjugate or negation is resolved.
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"canonical_strides takes a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ValueError(f"a {'nested' if tensor.is_nested else tensor.layout} tensor has no strides; make it dense")
    wanted = tuple(prod([max(size, 1) for size in tensor.shape[axis + 1 :]]) for axis in range(tensor.ndim))
    dense = tensor.contiguous().resolve_conj().resolve_neg()
    return dense if dense.stride() == wanted else dense.as_strided(dense.shape, wanted)


def linear_shape(
    input: Sequence[int], weight: Sequence[int], bias: Sequence[int] | None = None, device_dims: int = 0
) -> Shape:
    """The shape of `input @ weight.T + bias`, or `TrainGuardError`.

    The weight is (*devices, out, in) and the bias (*devices, out), with `device_dims` device axes. Every device gets
    the whole input, (*batch, in), so the result is (*devices, *batch, out). Sizes may be symbolic, as in a fake kernel.
    """
    if isinstance(device_dims, bool) or not isinstance(device_dims, int) or device_dims < 0:
        raise ValueError(f"device_dims must be a whole number, 0 or more, not {device_dims!r}")
    sizes = _sizes("input", input), _sizes("weight", weight), None if bias is None else _sizes("bias", bias)
    call = LinearCall(*sizes, device_dims, location=caller())
    raise_for(call)
    return (*call.weight[:device_dims], *call.input[:-1], call.weight[-2])


def _sizes(name: str, shape: Sequence[int]) -> Shape:
    if isinstance(shape, torch.Tensor):
        raise TypeError(f"{name} must be a shape, not a tensor; pass {name}.shape")
    try:
        sizes = tuple(size if isinstance(size, torch.SymInt) else operator.index(size) for size in shape)
    except TypeError:
        raise TypeError(f"{name} must be a sequence of whole numbers, not {shape!r}") from None
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise ValueError(f"{name} has a negative size: {sizes}")
    return sizes
