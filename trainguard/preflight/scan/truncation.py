"""Measures in Arrow what a length limit takes from tokenized rows."""

from typing import Any

import numpy as np
import pyarrow.compute as pc

from trainguard.facts.batch import IGNORE
from trainguard.facts.data import Truncation
from trainguard.findings import MAX_ROWS

_PAIR = ("prompt_ids", "chosen_ids", "rejected_ids")
_MASKS = {"labels": IGNORE, "completion_mask": 0, "assistant_masks": 0}
"""Each column's value for a token that is no part of an answer."""
_BATCH_ROWS = 1000


def is_tokenized(columns: list[str]) -> bool:
    return "input_ids" in columns or set(_PAIR) <= set(columns)


def read_truncation(dataset: Any, limit: int, *, keeps_end: bool) -> Truncation:
    """`dataset` is an Arrow data set with at least one row."""
    columns = dataset.column_names
    wanted = [name for name in ("input_ids", *_MASKS) if name in columns] if "input_ids" in columns else list(_PAIR)
    tables = dataset.select_columns(wanted).with_format("arrow").iter(_BATCH_ROWS)
    length, start, end = np.concatenate([_spans(table) for table in tables], axis=1)
    # With no token masked, only a conversation is known to end in an answer.
    answered = (end > start) & ("messages" in columns or bool(np.any(end - start < length)))
    if keeps_end:
        start, end = length - end, length - start
    needed = np.where(answered, end, 0)
    cut = np.flatnonzero(needed > limit)
    return Truncation(
        rows=len(length),
        limit=limit,
        too_long=int(np.count_nonzero(length > limit)),
        cut=len(cut),
        lost=int(np.count_nonzero(answered & (start >= limit))),
        enough=int(np.quantile(needed, 0.99, method="inverted_cdf")),
        examples=tuple(cut[:MAX_ROWS].tolist()),
    )


def _spans(table: Any) -> np.ndarray:
    """Each row's length, and where its answers start and end."""
    if "input_ids" not in table.column_names:
        prompt, chosen, rejected = (_lengths(table[name]) for name in _PAIR)
        length = prompt + np.maximum(chosen, rejected)
        return np.stack([length, prompt, length])
    length = _lengths(table["input_ids"])
    masks = [
        pc.list_flatten(table[name]).to_numpy() != outside
        for name, outside in _MASKS.items()
        if name in table.column_names and np.array_equal(_lengths(table[name]), length)
    ]
    if not masks:
        return np.stack([length, np.zeros_like(length), length])
    inside = np.flatnonzero(np.logical_and.reduce(masks))
    offsets = length.cumsum() - length
    first, after = np.searchsorted(inside, offsets), np.searchsorted(inside, offsets + length)
    inside = np.append(inside, 0)  # For the rows that have no answer.
    return np.stack([length, *np.where(after > first, [inside[first] - offsets, inside[after - 1] + 1 - offsets], 0)])


def _lengths(column: Any) -> np.ndarray:
    return np.asarray(pc.list_value_length(column).fill_null(0).to_numpy(), np.int64)
