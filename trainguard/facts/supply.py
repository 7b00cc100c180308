"""What the data set supplies, and how much of it reaches the batch."""

from dataclasses import dataclass

import numpy as np

from trainguard.facts.batch import Batch


@dataclass(frozen=True)
class IgnoredMask:
    """Rows mark tokens as not to be trained, and the batch's labels ask for those tokens."""

    column: str
    rows: tuple[int, ...]
    count: int
    marked: int
    """How many rows of the batch mark any token so."""
    tokens: tuple[int, ...]
    """The first such tokens of one row."""
    removed: bool
    """Whether Trainer removes the column before the collator sees it."""
    other_columns: bool
    """Whether the batch has a further value for each token, from which a loss could take the mask."""
    location: str | None


@dataclass(frozen=True)
class DroppedColumns:
    """Trainer removes columns of numbers from the rows."""

    dropped: tuple[str, ...]
    batch_keys: tuple[str, ...]


@dataclass(frozen=True)
class WorkerBatch:
    """The rows that one of several loader workers drew from a stream."""

    epoch: int
    """The same for all workers during one pass over the loader, and different in the next."""
    worker: int
    workers: int
    number: int
    """How many batches this worker had built before."""
    digests: tuple[int, ...]


@dataclass(frozen=True)
class Pairs:
    """A batch of preference pairs."""

    equal: np.ndarray
    """For each pair, whether the chosen and the rejected tokens are the same."""
    rows: tuple[int, ...]
    """The data set's rows behind the equal pairs."""
    ending: tuple[int, ...] = ()
    """The last tokens of the first equal pair."""
    length: int = 0


@dataclass(frozen=True)
class ImageFailure:
    """A batch with images raised in a pass on the side."""

    error: str
    batch: Batch
