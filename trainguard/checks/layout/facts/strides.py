"""Decides whether a tensor with given strides can be viewed in another shape."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod


def resolve_shape(count: int, target: Sequence[int]) -> tuple[int, ...] | None:
    """`target` with its -1 filled in, or None if it cannot hold exactly `count` elements."""
    if any(size < -1 for size in target) or list(target).count(-1) > 1:
        return None
    known = prod(size for size in target if size != -1)
    if -1 not in target:
        return tuple(target) if known == count else None
    if known == 0 or count % known:
        return None
    return tuple(count // known if size == -1 else size for size in target)


def unmergeable(shape: Sequence[int], strides: Sequence[int], target: Sequence[int]) -> tuple[int, int] | None:
    """Two dimensions that the resolved shape `target` would have to merge although they are not adjacent in memory.

    Adjacent dimensions form one contiguous block if the outer stride equals the inner size times the inner stride. A
    view may split and merge freely within a block, so it is legal if the target keeps every boundary between blocks.
    """
    if 0 in shape:
        return None
    boundaries = {prod(target[axis:]) for axis in range(len(target))}
    real = [axis for axis, size in enumerate(shape) if size != 1]
    for outer, inner in reversed(list(pairwise(real))):
        if strides[outer] != shape[inner] * strides[inner] and prod(shape[inner:]) not in boundaries:
            return outer, inner
    return None


def explain(shape: Sequence[int], strides: Sequence[int], target: Sequence[int]) -> str | None:
    """Why the view is illegal, or None if it is legal."""
    resolved = resolve_shape(prod(shape), target)
    if resolved is None:
        return f"shape {tuple(shape)} has {prod(shape)} elements, which do not determine or fill shape {tuple(target)}"
    if (pair := unmergeable(shape, strides, resolved)) is None:
        return None
    outer, inner = pair
    return (
        f"shape {tuple(shape)} with strides {tuple(strides)} cannot be viewed as {resolved}: dimensions {outer} and "
        f"{inner} would have to merge, but dimension {outer} has stride {strides[outer]}, "
        f"not {shape[inner]} * {strides[inner]} = {shape[inner] * strides[inner]}"
    )
