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
    """The labels and the inputs shared memory."""

    labels: str
    inputs: str
    outcome: Literal["intact", "repaired", "rewritten", "untraced"]
    """`rewritten`: values other than -100 were written too. `untraced`: the write could not be traced."""
    location: str | None
    rows: tuple[int, ...] = ()
    at_model: bool = False
    """Whether it was seen in the model's arguments, instead of a batch that the loss code could still change."""


@dataclass(frozen=True)
class RowWrite:
    """The collator modified rows that the dataset keeps in memory."""

    column: str | None
    location: str | None
    rows: tuple[int, ...] = ()
    restored: bool = True
    """False if a value was too large to have been copied beforehand."""


@dataclass(frozen=True)
class ColumnFault:
    column: str
    kind: Literal["ragged", "none", "missing", "text"]
    detail: str = ""


@dataclass(frozen=True)
class BuildFailure:
    """The dataset or the collator raised an exception."""

    stage: Literal["data set", "collator"]
    """Spelled as in the `evidence` of released reports."""
    error: str
    location: str | None
    rows: tuple[int, ...] = ()
    fault: ColumnFault | None = None


@dataclass(frozen=True)
class EmptyData:
    """A split has no rows."""
