"""Facts about what happened when a batch met the model."""

from dataclasses import dataclass
from typing import Literal

from trainguard.core.facts.batch import Batch

IndexKind = Literal["token", "position", "token type", "label"]


@dataclass(frozen=True)
class IndexOutOfRange:
    """An index beyond the table or the head that it selects from."""

    kind: IndexKind
    value: int
    limit: int
    """How many rows or classes there are. For positions: how many tokens fit."""
    location: str | None
    key: str | None
    """The column of the batch that it came from, if that is known."""
    batch: Batch
    proven: bool = True
    """False if the index could not be followed to the table."""
    generated: int = 0
    """For positions: the batch holds prompts, after which the policy may generate so many tokens."""
    fused: bool = False
    """For a label: it went into an `autograd.Function` of the user's, which cannot be seen into."""
    gathered_at: str | None = None
    """For a label: the line at which it selects from a tensor, as in `gather`, and not from a loss's classes."""


@dataclass(frozen=True)
class FailedPass:
    """An exception of the model or the loss that has ended the run, or would, and that no other fact explains."""

    error: str
    location: str | None
    rows: tuple[int, ...]
    """Those of the batch that fail alone, if some do and some do not. Otherwise all its rows."""
    narrowed: bool
    shapes: dict[str, tuple[int, ...]]
    ranges: dict[str, tuple[int, int]] | None = None
    """Only if a kernel has ended the device's context: the least and greatest value of each integer column."""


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
