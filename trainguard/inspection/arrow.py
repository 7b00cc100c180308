"""Reads a dataset's integer columns directly from Arrow, to count tokens and to find the rows worth collating."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainguard.compat.datasets_ import is_arrow, storage_of
from trainguard.core.facts.batch import IGNORE, is_labels_key
from trainguard.core.findings import MAX_ROWS

CHUNK_ROWS = 1000
_MAX_BAD_VALUES = 64
_SIGNATURE_POSITIONS = np.linspace(0, 1, 8)
_SIGNATURE_WEIGHTS = np.random.default_rng(0).integers(1, 2**62, len(_SIGNATURE_POSITIONS))


def token_columns(dataset: Any) -> list[str]:
    """The columns of token ids, if the rows are plain Arrow. Otherwise the collator or a transform makes the ids."""
    if not is_arrow(dataset) or dataset.format["type"] == "custom":
        return []
    schema = storage_of(dataset)[0].schema
    names = [name for name in schema.names if name.endswith("_ids") and _is_integer_list(schema.field(name).type)]
    return [name for name in names if name not in ("position_ids", "token_type_ids", "label_ids")]


@dataclass
class ArrowScan:
    rows: int = 0
    tokens: int = 0
    lengths: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """How many rows have each length."""
    unlabelled: int | None = None
    """How many rows have only -100 as labels; None if there is no such column."""
    unlabelled_rows: list[int] = field(default_factory=list)
    odd: dict[Any, list[int]] = field(default_factory=dict)
    """Unusual rows, by the reason."""
    _records: dict[Any, int] = field(default_factory=dict)

    def note(self, reason: Any, rows: np.ndarray) -> None:
        known = self.odd.setdefault(reason, [])
        known += rows[: MAX_ROWS - len(known)].tolist()

    def note_extremes(self, name: Any, values: np.ndarray, rows: np.ndarray, signs: tuple[int, ...] = (1, -1)) -> None:
        for sign in signs if len(values) else ():
            place = values.argmax() if sign > 0 else values.argmin()
            if (value := sign * int(values[place])) > self._records.get((name, sign), value - 1):
                self._records[name, sign] = value
                self.odd[name, sign] = [int(rows[place])]


def scan_arrow(
    dataset: Any, count: int, limit_of: Callable[[str], int | None], advance: Callable[[int], Any] = int
) -> ArrowScan:
    """Scan the first `count` rows. `limit_of(column)` is one more than the largest value that it is known to allow."""
    scan, tokens = ArrowScan(), token_columns(dataset)
    for chunk, rows in _chunks(dataset, count):
        sizes = {}
        for name, column in zip(chunk.schema.names, chunk.columns, strict=True):
            if column.null_count:
                scan.note((name, "null"), rows[column.is_null().to_numpy(zero_copy_only=False)])
            if _is_integer_list(column.type):
                sizes[name] = _scan_lists(scan, name, column, rows, limit_of(name))
            elif pa.types.is_integer(column.type):
                values = column.fill_null(0).to_numpy()
                scan.note_extremes(name, values, rows)
                _note_outside(scan, name, values, np.arange(len(rows) + 1), rows, limit_of(name))
        if "input_ids" in sizes:
            for name in sizes.keys() - {"input_ids"}:
                scan.note((name, "length"), rows[sizes[name] != sizes["input_ids"]])
        lengths = _sequence_lengths({name: sizes[name] for name in tokens})
        scan.note_extremes("length", lengths, rows)
        counts = np.bincount(lengths, minlength=len(scan.lengths))
        counts[: len(scan.lengths)] += scan.lengths
        scan.rows, scan.lengths = scan.rows + len(rows), counts
        scan.tokens += sum(int(sizes[name].sum()) for name in tokens)
        advance(len(rows))
    return scan


def signatures(dataset: Any, count: int, column: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Row indices, and a hash of each row's length and a few of its tokens. Equal rows have equal hashes."""
    for chunk, rows in _chunks(dataset, count):
        values, offsets = _flat(chunk.column(column))
        lengths = np.diff(offsets)
        if len(values):
            places = offsets[:-1, None] + (np.maximum(lengths - 1, 0)[:, None] * _SIGNATURE_POSITIONS).astype(np.int64)
            yield rows, values.take(places, mode="clip") @ _SIGNATURE_WEIGHTS + lengths


def _sequence_lengths(sizes: dict[str, np.ndarray]) -> np.ndarray:
    """A prompt is joined to the longer of its answers."""
    prompt = sizes.pop("prompt_ids", 0) if len(sizes) > 1 else 0
    return np.maximum.reduce(list(sizes.values())) + prompt


def _scan_lists(scan: ArrowScan, name: str, column: pa.Array, rows: np.ndarray, limit: int | None) -> np.ndarray:
    values, offsets = _flat(column)
    lengths = np.diff(offsets)
    scan.note_extremes((name, "size"), lengths, rows)
    if column.values.null_count:
        holes = np.flatnonzero(column.flatten().is_null().to_numpy(zero_copy_only=False))
        scan.note((name, "null"), rows[np.searchsorted(offsets, holes, side="right") - 1])
    if "mask" in name or not len(values):
        return lengths
    filled = lengths > 0
    highest = np.maximum.reduceat(values, offsets[:-1][filled])
    scan.note_extremes(name, highest, rows[filled], signs=(1,))
    low = int(values.min())
    if is_labels_key(name):
        unlabelled = rows[filled][highest == IGNORE]
        scan.unlabelled = (scan.unlabelled or 0) + len(unlabelled)
        scan.unlabelled_rows += unlabelled[: MAX_ROWS - len(scan.unlabelled_rows)].tolist()
        # Read as unsigned, the largest value is the negative one nearest to zero.
        if low == IGNORE and int(values.view(f"u{values.itemsize}").max()) == (1 << 8 * values.itemsize) + IGNORE:
            low = 0
    if low < 0 or (limit is not None and highest.max() >= limit):
        _note_outside(scan, name, values, offsets, rows, limit)
    return lengths


def _note_outside(
    scan: ArrowScan, name: str, values: np.ndarray, offsets: np.ndarray, rows: np.ndarray, limit: int | None
) -> None:
    """Keeps rows separately for each bad value, so that a placeholder id in every row does not hide other ids."""
    if limit is None:
        return
    outside = (values < 0) | (values >= limit)
    places = np.flatnonzero(outside & (values != IGNORE) if is_labels_key(name) else outside)
    for value in np.unique(values[places])[:_MAX_BAD_VALUES].tolist():
        if (name, value, "outside") in scan.odd or len(scan.odd) < 4 * _MAX_BAD_VALUES:
            owners = np.searchsorted(offsets, places[values[places] == value], side="right") - 1
            scan.note((name, value, "outside"), rows[np.unique(owners)])


def _chunks(dataset: Any, count: int) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """Chunks of the Arrow table, each with its rows' indices in the dataset, which `select` and `shuffle` change."""
    table, indices = storage_of(dataset)
    numbers = None
    if indices is not None:
        indices = indices[:count]
        numbers = np.full(table.num_rows, -1, np.int64 if len(indices) >= 2**31 else np.int32)
        numbers[indices[::-1]] = np.arange(len(indices))[::-1]
    start = 0
    for chunk in (table.slice(0, count) if numbers is None else table).to_batches(CHUNK_ROWS):
        end = start + chunk.num_rows
        rows = np.arange(start, end) if numbers is None else numbers[start:end]
        if not (kept := rows >= 0).all():
            chunk, rows = chunk.filter(kept), rows[kept]
        if len(rows):
            yield chunk, rows
        start = end


def _flat(column: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """A list column's values end to end, without a copy unless some are null, and where each row starts."""
    if column.null_count or pa.types.is_fixed_size_list(column.type):
        sizes = pc.list_value_length(column).fill_null(0).to_numpy()
        offsets = np.concatenate([[0], np.cumsum(sizes)])
    else:
        offsets = column.offsets.to_numpy()
        offsets = offsets - offsets[0]
    values = column.flatten()
    return (values.fill_null(0) if values.null_count else values).to_numpy(), offsets


def _is_integer_list(kind: pa.DataType) -> bool:
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return is_list and pa.types.is_integer(kind.value_type)
