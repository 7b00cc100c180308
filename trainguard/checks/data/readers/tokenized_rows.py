"""Reads what a length limit and a trainer's filter remove from the tokenized rows of an Arrow dataset."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from trainguard.checks.data.facts import DroppedRows, Truncation
from trainguard.compat.datasets_ import storage_of
from trainguard.core.facts.batch import IGNORE
from trainguard.core.findings import MAX_ROWS

_ANSWER_COLUMNS = ("chosen_ids", "rejected_ids", "completion_ids", "chosen_input_ids", "rejected_input_ids")
_PROMPT_COLUMNS = ("prompt_ids", "prompt_input_ids")
_CHAT_COLUMNS = ("input_ids", "messages", "tools", "chat_template_kwargs")
_MASKS = {"labels": IGNORE, "completion_mask": 0, "assistant_masks": 0}
"""Each column's value for a token that is not part of an answer."""
_BATCH_ROWS = 1000
MAX_RENDERED_CHATS = 2000
"""If more conversations are too long, each of these stands for others of about its length."""


def id_columns(names: Collection[str]) -> list[str]:
    if "chosen_labels" in names or "completion_labels" in names:
        return []  # These answers include their prompts, and are already truncated.
    return (
        ["input_ids"]
        if "input_ids" in names
        else [name for name in (*_PROMPT_COLUMNS, *_ANSWER_COLUMNS) if name in names]
    )


def is_cut_at_limit(names: Collection[str]) -> bool:
    """False for the pairs of a reward model, which have no separate prompt and are dropped instead of truncated."""
    return any(name in ("input_ids", *_PROMPT_COLUMNS) for name in id_columns(names))


def read_dropped(kept: Any, before: Any | None, limit: int | None) -> DroppedRows:
    """Filtered rows stay in the Arrow table. Without the dataset `before` the filter, only rows at the limit count."""
    table, indices = storage_of(kept)
    earlier = None if before is None else storage_of(before)[1]
    every = np.arange(len(table)) if earlier is None else earlier
    dropped = np.zeros(0, int) if indices is None else np.flatnonzero(~np.isin(every, indices))
    if not len(dropped):
        return DroppedRows(len(kept), 0, limit, 0, None, ())
    lengths = _whole_lengths(table)[every]
    long = dropped[lengths[dropped] >= (limit or np.inf)]
    dropped = long if before is None else dropped
    enough = None if "input_ids" in table.column_names else int(np.quantile(lengths, 0.99, method="inverted_cdf"))
    examples = tuple(dropped[:MAX_ROWS].tolist())
    return DroppedRows(len(kept) + len(dropped), len(dropped), limit, len(long), enough, examples)


def read_truncation(
    dataset: Any, limit: int, *, keeps_end: bool, answer_start: Callable[[dict[str, Any]], int]
) -> Truncation:
    """What a length limit removes from tokenized rows. `dataset` is an Arrow dataset with at least one row.

    `answer_start` finds the first answer of a conversation that is too long, if no mask shows it.
    """
    columns = dataset.column_names
    length, start, end = np.concatenate([_spans(table) for table in _tables(dataset)], axis=1)
    answered = _are_answered(columns, length, start, end)
    unmasked = np.flatnonzero((length > limit) & (end - start == length) & ({"messages", "input_ids"} <= set(columns)))
    if len(unmasked):
        read = dataset.select_columns([name for name in _CHAT_COLUMNS if name in columns]).with_format(None)
        by_length = unmasked[np.argsort(length[unmasked], kind="stable")]
        for alike in np.array_split(by_length, min(len(by_length), MAX_RENDERED_CHATS)):
            start[alike] = np.minimum(answer_start(read[int(alike[len(alike) // 2])]), length[alike])
    if keeps_end:
        start, end = length - end, length - start
    needed = np.where(answered, end, 0)
    enough = int(np.quantile(needed, 0.99, method="inverted_cdf"))
    found = _truncation(length, limit, needed > limit, answered & (start >= limit), enough)
    return replace(found, is_estimate=len(unmasked) > MAX_RENDERED_CHATS)


def read_stored_truncation(dataset: Any, limit: int, stops: Collection[int]) -> Truncation:
    """For rows that the trainer has prepared. A truncated one fills the limit, and lacks its stop token."""
    return replace(_stored_truncation(_tables(dataset), dataset.column_names, limit, stops), lost=0)


def read_truncation_with_dropped(dataset: Any, limit: int, stops: Collection[int]) -> Truncation:
    """The same for the whole Arrow table, which still has the rows that the trainer dropped for having no target."""
    table, columns = storage_of(dataset)[0], dataset.column_names
    return _stored_truncation(table.select(_span_columns(columns)).to_batches(_BATCH_ROWS), columns, limit, stops)


def _stored_truncation(tables: Iterable[Any], columns: list[str], limit: int, stops: Collection[int]) -> Truncation:
    measured = [np.concatenate([_spans(table), _last_two(table["input_ids"])]) for table in tables]
    length, start, end, *last = np.concatenate(measured, axis=1)
    is_unfinished = _are_answered(columns, length, start, end) & (end == limit) & ~np.isin(last, [*stops]).any(axis=0)
    # A row that ends in the same token twice may be padded to the limit.
    lost = (length == limit) & (end == start) & (last[0] != last[1])
    return _truncation(length, limit, ((length == limit) & is_unfinished) | lost, lost, None)


def _truncation(length: np.ndarray, limit: int, cut: np.ndarray, lost: np.ndarray, enough: int | None) -> Truncation:
    too_long, cut_rows, lost_rows = (int(np.count_nonzero(each)) for each in (length > limit, cut, lost))
    examples = tuple(np.flatnonzero(cut)[:MAX_ROWS].tolist())
    return Truncation(len(length), limit, too_long, cut_rows, lost_rows, enough, examples)


def _are_answered(columns: list[str], length: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """With no token masked, only a conversation is known to end in an answer."""
    return np.asarray((end > start) & ("messages" in columns or bool(np.any(end - start < length))))


def _span_columns(columns: list[str]) -> list[str]:
    return [*id_columns(columns), *(name for name in _MASKS if name in columns and "input_ids" in columns)]


def _tables(dataset: Any) -> Any:
    return dataset.select_columns(_span_columns(dataset.column_names)).with_format("arrow").iter(_BATCH_ROWS)


def _last_two(ids: Any) -> np.ndarray:
    """Of each row. A shorter row gets other values."""
    ends = _lengths(ids).cumsum()
    return np.asarray(np.append([-1, -1], pc.list_flatten(ids).to_numpy())[[ends, ends + 1]])


def _spans(table: Any) -> np.ndarray:
    """Each row's length, and where its answers start and end."""
    if "input_ids" not in table.column_names:
        length = _whole_lengths(table)
        return np.stack([length, _lengths(table[id_columns(table.column_names)[0]]), length])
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


def _whole_lengths(table: Any) -> np.ndarray:
    lengths = {name: _lengths(table[name]) for name in id_columns(table.column_names)}
    prompts = [lengths.pop(name) for name in _PROMPT_COLUMNS if name in lengths]
    return np.asarray(sum(prompts) + np.max([*lengths.values(), np.zeros(len(table), int)], axis=0))


def _lengths(column: Any) -> np.ndarray:
    return np.asarray(pc.list_value_length(column).fill_null(0).to_numpy(), np.int64)
