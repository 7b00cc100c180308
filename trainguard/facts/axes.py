"""Following the batch and sequence axes through reshapes.

A probe gives each axis a prime size that divides no size of the model, so the axis can be recognised in any shape.
A reshape keeps the order of elements, so an axis must have the same number of elements to its right before and after.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isqrt, prod

from trainguard.facts.forward import IllegalView


@dataclass(frozen=True)
class Scramble:
    """A legal reshape that moved an axis."""

    axis: str
    module: str | None
    location: str | None
    before: tuple[str, ...]
    after: tuple[str, ...]
    """Both shapes, with the probe's sizes replaced by the axes' names."""


@dataclass(frozen=True)
class LatentView:
    """A view that is legal for the run's batches only because they have one row or one token."""

    view: IllegalView
    axis: str


def spans(shape: Sequence[int], prime: int) -> set[int]:
    """How many elements may lie to the right of the axis. Inside a merged dimension there are several answers."""
    index = next(i for i, size in enumerate(shape) if size % prime == 0)
    rest, inner = shape[index] // prime, prod(shape[index + 1 :])
    small = [factor for factor in range(1, isqrt(rest) + 1) if rest % factor == 0]
    return {inner * factor for low in small for factor in (low, rest // low)}


def is_moved(before: Sequence[int], after: Sequence[int], prime: int) -> bool:
    """Whether the reshape certainly moves the axis. One that occurs twice, as in attention scores, is not followed."""
    count = prod(before)
    if count == 0 or count % prime or count % prime**2 == 0:
        return False
    return not spans(before, prime) & spans(after, prime)


def named(shape: Sequence[int], axes: dict[int, str]) -> tuple[str, ...]:
    def name(size: int) -> str:
        factors = [axis for prime, axis in axes.items() if size % prime == 0]
        rest = size // prod(prime for prime in axes if size % prime == 0)
        return "*".join([*factors, str(rest)] if rest > 1 or not factors else factors)

    return tuple(map(name, shape))
