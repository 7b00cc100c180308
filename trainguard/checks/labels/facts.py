"""What the rows of a batch train the model on, and how much of the dataset reaches the batch."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Alignment:
    """How far ahead of each output its target lies in the inputs, as measured on the loss that really runs."""

    matches: tuple[float, float, float]
    """The share of targets equal to the input token 0, 1 and 2 positions on."""
    targets: int
    loss_shift: int | None
    """How far the loss moves the batch's labels; None if it does not take its targets from them."""
    inputs: tuple[int, ...]
    wanted: tuple[int, ...]
    """A few consecutive input tokens, and the targets of the outputs there."""
    rows: tuple[int, ...]
    added_head: bool = False
    """The outputs are of a head that was added beside a language model's own, or on top of a frozen model."""


@dataclass(frozen=True)
class NoTargetYet:
    """The rows are cut, and so far no stretch of them has had a target, on any of so many ranks."""

    ranks: int


@dataclass(frozen=True)
class AllDataSeen:
    """Every training row has been part of a `Supervision`."""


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
class MisplacedColumn:
    column: str
    parameter: str
    location: str | None


@dataclass(frozen=True)
class UnshiftedDecoder:
    """A model that makes its own loss is given both its decoder's inputs and its labels."""

    equal: bool
    rows: tuple[int, ...]


@dataclass(frozen=True)
class SplitClasses:
    names: tuple[str, ...]
    """By their number. Empty if the data names none."""
    counts: Mapping[int, int]
    """Empty unless each row has one class."""


@dataclass(frozen=True)
class ClassNames:
    train: SplitClasses
    held_out: Mapping[str, SplitClasses]
    model: tuple[str, ...]


@dataclass(frozen=True)
class InputSignal:
    """One column of the opening rows."""

    key: str
    count: int
    rows: tuple[int, ...]
    low: float
    high: float
    spread: float
    """The widest range of any channel."""
    identical: bool
    labels_differ: bool
    nonfinite: bool
