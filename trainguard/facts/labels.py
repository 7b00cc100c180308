"""What the rows of a batch train the model on, and how much of the dataset reaches the batch."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from trainguard.facts.batch import Batch


@dataclass
class Supervision:
    """The token rows of a training batch, and which of their tokens the loss asks for."""

    batch: Batch
    ids: np.ndarray | None
    """`input_ids`, of shape (rows, tokens). None for sound and images."""
    mask: np.ndarray | None
    """A 2-D attention mask as booleans, if there is one."""
    kind: Literal["causal", "tokens", "seq2seq", "rows", "prompts", "unknown"] = "unknown"
    """What has a target: the next token, each token itself, a decoder's tokens, a whole row, or only what follows."""
    trained: np.ndarray | None = field(default=None, repr=False)
    """For `causal` and `tokens`: over `ids`, whether the token there is a target. Else over `labels`."""
    cut: bool = False
    """Whether these may be stretches of longer rows, whose other tokens and targets go to other ranks."""
    rows_before: int = 0
    """How many rows have been judged before these."""

    def rows(self, where: np.ndarray) -> tuple[int, ...]:
        return self.batch.rows_at("labels" if self.ids is None else "input_ids", where)

    def written(self, vocabulary: int | None) -> tuple[np.ndarray, np.ndarray] | None:
        """Where the targets are tokens: the rows that hold them, and which of their places are targets."""
        if self.kind == "causal" and self.ids is not None and self.trained is not None:
            return self.ids, self.trained
        column = self.batch.columns.get("labels")
        is_transcript = self.ids is None and column is not None and column.high is not None and len(column.shape) == 2
        if column and (self.kind == "seq2seq" or is_transcript or (self.kind == "tokens" and vocabulary)):
            return (labels := self.batch.array("labels")), labels >= 0
        return None

    @cached_property
    def real(self) -> np.ndarray:
        assert self.ids is not None
        return np.ones(self.ids.shape, bool) if self.mask is None else self.mask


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


def run_length(flags: np.ndarray) -> np.ndarray:
    """For each row, how many true values it starts with."""
    return np.where(flags.all(axis=1), flags.shape[1], flags.argmin(axis=1))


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
