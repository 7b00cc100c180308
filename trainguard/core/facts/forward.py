"""Facts about the forward pass of a batch."""

from dataclasses import dataclass
from typing import Literal

from trainguard.core.facts.batch import Batch

IndexKind = Literal["token", "position", "token type", "label"]


@dataclass(frozen=True)
class IndexOutOfRange:
    """An index that is out of range for its embedding or head."""

    kind: IndexKind
    value: int
    limit: int
    """How many rows or classes there are. For positions: how many tokens fit."""
    location: str | None
    key: str | None
    """The column of the batch that it came from, if that is known."""
    batch: Batch
    proven: bool = True
    """False if the index could not be traced to the embedding or the loss."""
    generated: int = 0
    """For positions: the batch holds prompts, after which the policy may generate this many tokens."""
    fused: bool = False
    """For a label: whether it was passed to a custom `autograd.Function`, whose code cannot be traced."""
    gathered_at: str | None = None
    """For a label that indexes a tensor, as in `gather`, instead of going to a loss: the line that does so."""


@dataclass(frozen=True)
class FailedPass:
    """An exception in the model or the loss that ended the run, or would end it, and that no other fact explains."""

    error: str
    location: str | None
    rows: tuple[int, ...]
    """The rows that fail when run alone, if other rows succeed (`narrowed`). Otherwise all rows of the batch."""
    narrowed: bool
    shapes: dict[str, tuple[int, ...]]
    ranges: dict[str, tuple[int, int]] | None = None
    """Set only if a failed kernel made the device unusable: the minimum and maximum of each integer column."""


@dataclass(frozen=True)
class StrideOrigin:
    """The operation that gave a tensor its strides."""

    operation: str
    location: str | None


@dataclass(frozen=True)
class IllegalView:
    """A `view` that its tensor's strides do not allow. Shapes are absent if the call could not be traced."""

    module: str | None
    location: str | None
    shape: tuple[int, ...] | None = None
    strides: tuple[int, ...] | None = None
    target: tuple[int, ...] = ()
    origin: StrideOrigin | None = None
