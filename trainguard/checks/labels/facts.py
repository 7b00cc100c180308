"""What the rows of a batch train the model on, and how much of the dataset reaches the batch."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Alignment:
    """The offset between each position and its target in the inputs, measured on the loss that actually runs."""

    matches: tuple[float, float, float]
    """The share of targets that equal the input token at an offset of 0, 1 and 2."""
    targets: int
    loss_shift: int | None
    """By how many positions the loss shifts the batch's labels. None if its targets are not the labels."""
    example_inputs: tuple[int, ...]
    example_targets: tuple[int, ...]
    """A few consecutive input tokens, and the targets at the same positions."""
    rows: tuple[int, ...]
    added_head: bool = False
    """The logits come from a head that was added beside the LM head, or on top of a frozen model."""


@dataclass(frozen=True)
class NoTargetYet:
    """Sequence parallelism splits the rows, and no shard on any of these ranks has had a target so far."""

    ranks: int


@dataclass(frozen=True)
class AllDataSeen:
    """Every training row has been part of a `Supervision`."""


@dataclass(frozen=True)
class IgnoredMask:
    """Dataset rows mask some tokens, but the batch's labels train them."""

    column: str
    rows: tuple[int, ...]
    count: int
    marked: int
    """How many rows of the batch mask any token. `count` of them lose their mask."""
    tokens: tuple[int, ...]
    """The first such tokens of one row."""
    removed: bool
    """Whether Trainer removes the column before the collator sees it."""
    other_columns: bool
    """Whether the batch has another per-token column, from which a custom loss could take the mask."""
    location: str | None


@dataclass(frozen=True)
class DroppedColumns:
    """Trainer removes numeric columns from the rows."""

    dropped: tuple[str, ...]
    batch_keys: tuple[str, ...]


@dataclass(frozen=True)
class WorkerBatch:
    """The rows that one of several DataLoader workers read from an `IterableDataset`."""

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
    """The dataset rows of the equal pairs."""
    ending: tuple[int, ...] = ()
    """The last tokens of the first equal pair."""
    length: int = 0


@dataclass(frozen=True)
class MisplacedColumn:
    """A custom loop passes a column of the batch to a `forward` parameter of another name."""

    column: str
    parameter: str
    location: str | None


@dataclass(frozen=True)
class ColumnsInPlace:
    """A custom loop passes each column to the parameter of the same name."""


@dataclass(frozen=True)
class DecoderInputs:
    """A model that computes the loss itself is given both `decoder_input_ids` and `labels`."""

    equal_labels: bool
    rows: tuple[int, ...]


@dataclass(frozen=True)
class SplitClasses:
    names: tuple[str, ...]
    """In the order of their ids. Empty if the dataset has no class names."""
    counts: Mapping[int, int]
    """The number of rows for each class id. Empty unless each row has exactly one class."""


@dataclass(frozen=True)
class ClassNames:
    """The classes of a classifier, according to each split and to the model's `id2label`."""

    train: SplitClasses
    held_out: Mapping[str, SplitClasses]
    model: tuple[str, ...]


@dataclass(frozen=True)
class InputSignal:
    """Statistics of one input column over the first rows."""

    key: str
    count: int
    rows: tuple[int, ...]
    low: float
    high: float
    spread: float
    """The widest range of values in any channel."""
    identical: bool
    labels_differ: bool
    nonfinite: bool
