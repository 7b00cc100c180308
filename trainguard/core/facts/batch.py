"""A batch as the rules see it: its columns, with their shapes and ranges."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

IGNORE = -100
"""The label that PyTorch's and Transformers' losses ignore."""


Role = Literal["ids", "labels", "indices", "other"]


_PER_TEXT_KEYS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")


def is_ids_key(key: str) -> bool:
    return key.endswith("input_ids")


def is_labels_key(key: str) -> bool:
    return key.endswith(("labels", "label", "label_ids", "targets", "target"))


class Column(NamedTuple):
    """One tensor of a batch. The range is known for integer tensors other than masks."""

    shape: tuple[int, ...]
    integer: bool
    role: Role
    low: int | None = None
    """The lowest value, or 0 if none is negative. In labels, `IGNORE` does not count."""
    high: int | None = None


@dataclass(slots=True)
class Batch:
    columns: dict[str, Column]
    values: Mapping[str, Any] = field(repr=False)
    """The tensors by key; the integer and boolean ones are in CPU memory."""
    rows: tuple[int, ...] = ()
    """The row numbers in the dataset, if they are known."""
    offsets: tuple[int, ...] = ()
    """Where each of those rows starts, if the batch is a single flattened row."""
    number: int = 0
    """Its index among the run's training batches, starting at 1."""
    sampled: bool = True
    """Whether the checks that are too slow for every batch get this one."""
    shortens_logits: bool = False
    """Whether it has `logits_to_keep`, so its labels may be shorter than its ids. Only set for the batch rules."""

    def array(self, key: str) -> np.ndarray:
        return np.from_dlpack(self.values[key])

    def mask(self, key: str) -> np.ndarray:
        """A mask of any dtype, as booleans. An additive mask has negative values, and is 0 on the tokens it keeps."""
        if self.columns[key].integer:
            return np.from_dlpack(self.values[key]) != 0
        values = self.values[key].detach().cpu()
        is_additive = values.is_floating_point() and bool((values < 0).any())
        return (values >= 0 if is_additive else values != 0).numpy()

    def prefix(self, key: str | None) -> str:
        """`anchor_` for `anchor_attention_mask`, if there is an `anchor_input_ids`. Empty for any other column."""
        prefixes = (key.removesuffix(name) for name in _PER_TEXT_KEYS if key and key.endswith(name))
        return next((prefix for prefix in prefixes if f"{prefix}input_ids" in self.columns), "")

    def unprefixed(self, key: str) -> str:
        return key.removeprefix(self.prefix(key))

    def mask_excess(self) -> dict[str, int]:
        """For each prefix, by how many tokens its attention mask is longer than its ids."""
        found = {}
        for key, mask in self.columns.items():
            if key.endswith("_attention_mask") and len(mask.shape) == 2:
                ids = self.columns.get(f"{(prefix := key.removesuffix('attention_mask'))}input_ids")
                if ids is not None and ids.shape[:-1] == mask.shape[:-1]:
                    found[prefix] = mask.shape[1] - ids.shape[1]
        return found

    def rows_at(self, key: str, where: np.ndarray) -> tuple[int, ...]:
        """The dataset rows for the true entries of `where`, a mask over the column or over its first axis."""
        size = self.columns[key].shape[0] if self.columns[key].shape else 0
        if size == 1 and self.offsets and where.ndim == 2:
            owners = np.searchsorted(self.offsets, np.flatnonzero(where), side="right") - 1
            return tuple(self.rows[i] for i in np.unique(owners))
        # Preference batches stack all chosen answers on all rejected ones.
        if not self.rows or size not in (len(self.rows), 2 * len(self.rows)):
            return self.rows
        return tuple(self.rows[i % len(self.rows)] for i in np.flatnonzero(where.reshape(size, -1).any(axis=1)))
