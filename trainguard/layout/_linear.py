"""The shape of a linear layer's result, with or without device axes."""

import operator
from collections.abc import Sequence

import torch

from trainguard.checks.layout.facts.shapes import LinearCall, Shape
from trainguard.inspection.source import caller
from trainguard.layout._listener import raise_for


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
