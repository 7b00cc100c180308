"""Explains and normalizes a tensor's strides."""

from collections.abc import Sequence
from math import prod

import torch

from trainguard.checks.layout.facts import strides


def explain_view(tensor: torch.Tensor, shape: Sequence[int] | int) -> str | None:
    """`None` if `tensor.view(shape)` is legal, else the explanation. Never copies."""
    target = (shape,) if isinstance(shape, int) else tuple(map(int, shape))
    reason = strides.explain(tensor.shape, tensor.stride(), target)
    if reason is None or strides.resolve_shape(tensor.numel(), target) is None:
        return reason
    return f"{reason}. Use .reshape(...), or call .contiguous() first."


def canonical_strides(tensor: torch.Tensor) -> torch.Tensor:
    """The same values with standard C-order strides, size-1 dimensions included.

    `contiguous()` ignores the stride of a size-1 dimension, and consumers of raw buffers do not. Copies only if the
    memory is not already in that order, or does not hold the values: a lazy conjugate or negation is resolved.
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"canonical_strides takes a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ValueError(f"a {'nested' if tensor.is_nested else tensor.layout} tensor has no strides; make it dense")
    return restrided(tensor.contiguous().resolve_conj().resolve_neg())


def restrided(dense: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor with standard C-order strides. `torch.compile` can trace this."""
    wanted = tuple(prod([max(size, 1) for size in dense.shape[axis + 1 :]]) for axis in range(dense.ndim))
    return dense if dense.stride() == wanted else dense.as_strided(dense.shape, wanted)
