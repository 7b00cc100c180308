"""Facts about one batch, and about how it was built."""

from dataclasses import dataclass
from typing import Literal

from trainguard.core.facts.batch import Batch


@dataclass(frozen=True)
class AcceptedBatch:
    """A traced pass of this batch has ended without an exception."""

    batch: Batch


@dataclass(frozen=True)
class Alias:
    """Labels and inputs were the same memory."""

    labels: str
    inputs: str
    outcome: Literal["intact", "repaired", "rewritten", "untraced"]
    """`rewritten`: other values were written too. `untraced`: the write could not be followed."""
    location: str | None
    rows: tuple[int, ...] = ()
    at_model: bool = False
    """Seen in the ids that the model was called with, and not in a batch that the loss code could still change."""


@dataclass(frozen=True)
class RowWrite:
    """The collator changed rows that the data set keeps."""

    column: str | None
    location: str | None
    rows: tuple[int, ...] = ()
    restored: bool = True
    """False where a value was too large to have been copied beforehand."""


@dataclass(frozen=True)
class ColumnFault:
    column: str
    kind: Literal["ragged", "none", "missing", "text"]
    detail: str = ""


@dataclass(frozen=True)
class BuildFailure:
    """The data set or the collator raised."""

    stage: Literal["data set", "collator"]
    error: str
    location: str | None
    rows: tuple[int, ...] = ()
    fault: ColumnFault | None = None


@dataclass(frozen=True)
class EmptyData:
    """A split without a single row."""
