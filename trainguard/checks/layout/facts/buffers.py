"""Non-contiguous tensors that are passed to collectives."""

from dataclasses import dataclass
from typing import Literal

Harm = Literal["gaps", "overlap", "order", "disagreement", "refused"]


@dataclass(frozen=True)
class StridedBuffer:
    """A tensor whose strides the backend mishandles or has rejected."""

    collective: str
    backend: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    harm: Harm
    location: str | None
    other_rank: int | None = None
    """For a disagreement: the rank whose buffer has its dimensions in another order."""


@dataclass(frozen=True)
class UncheckedBuffer:
    """A non-contiguous tensor for which it is not known what the backend does."""

    collective: str
    location: str | None
    reason: str
