"""Which tokens of a batch are trained."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from trainguard.core.facts.batch import Batch


@dataclass
class Supervision:
    """The token rows of a training batch, and which of their tokens are targets of the loss."""

    batch: Batch
    ids: np.ndarray | None
    """`input_ids`, of shape (rows, tokens). None for audio and images."""
    mask: np.ndarray | None
    """A 2-D attention mask as booleans, if there is one."""
    kind: Literal["causal", "tokens", "seq2seq", "rows", "prompts", "unknown"] = "unknown"
    """What has a target: the next token, each token itself, a decoder's tokens, a whole row, or a later completion."""
    trained: np.ndarray | None = field(default=None, repr=False)
    """For `causal` and `tokens`: over `ids`, whether the token there is a target. Else over `labels`."""
    cut: bool = False
    """Whether these may be sequence-parallel shards of longer rows, whose other tokens go to other ranks."""
    rows_before: int = 0
    """How many rows have been judged before these."""

    def rows(self, where: np.ndarray) -> tuple[int, ...]:
        return self.batch.rows_at("labels" if self.ids is None else "input_ids", where)

    def written(self, vocabulary: int | None) -> tuple[np.ndarray, np.ndarray] | None:
        """If the targets are tokens: the rows that hold them, and a mask of the positions that are targets."""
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


def run_length(flags: np.ndarray) -> np.ndarray:
    """For each row, how many true values it starts with."""
    return np.where(flags.all(axis=1), flags.shape[1], flags.argmin(axis=1))
