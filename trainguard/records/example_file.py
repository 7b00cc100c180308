"""Stores a run's examples compactly, in one file of bounded size that all of the run's records share."""

from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path

import numpy as np

from trainguard.engine.atomic_file import write_atomically
from trainguard.records.container import pack, unpacked
from trainguard.records.parsing import Malformed, parse
from trainguard.records.sections import Columns, Example, Examples

EXAMPLES = "examples.safetensors"
MAX_BYTES = 8 << 20
MAX_ROW_VALUES = 1 << 22
"""A row with more is not kept. As 8-bit numbers they take half of the file."""
MAX_ROWS = 256
_VALUES_PER_BYTE = 8
"""At most, on average. It limits the memory that reading takes."""
_EXACT_VALUES = 4096
"""A column of at most so many floating-point numbers, such as a regression target, is not rounded."""
_MAX_STEP = 0.05
"""8 bits are enough if their step is at most this share of the standard deviation, as for pixels and spectrograms."""
_MAX_CHANNELS = 4
_COLUMN_BYTES, _FILE_BYTES = 512, 4096
"""Allowed for describing a column, beside its name, and for the rest of the header."""


@dataclass
class _Column:
    values: np.ndarray
    dtype: str
    width: int | None = None
    """The size of the last axis, if its constant end was left out."""
    low: np.ndarray | None = None
    step: np.ndarray | None = None


@dataclass
class _Row:
    columns: dict[str, _Column]
    row: int | None = None
    is_cut: bool = False
    rejected: dict[str, _Column] = field(default_factory=dict)

    @property
    def all_columns(self) -> list[tuple[str, _Column]]:
        return [*self.columns.items(), *self.rejected.items()]


@dataclass
class _Stored:
    held_out: list[_Row]
    training: list[_Row]
    evaluation: str | None = None
    why_none: str = ""


def write_examples(examples: Examples, folder: Path) -> None:
    """Rows that do not fit are left out evenly. Held-out rows get two thirds of the file, if they need them."""
    held_out, training = ([_packed(row) for row in rows] for rows in (examples.held_out, examples.training))
    room = MAX_BYTES - _FILE_BYTES
    held_out = _fitting(held_out, max(room * 2 // 3, room - _size(training)))
    training = _fitting(training, room - _size(held_out))
    why_none = examples.why_none
    if (examples.held_out or examples.training) and not (held_out or training):
        why_none = "the rows are too large to keep"
    stored = _Stored(held_out, training, examples.evaluation and examples.evaluation[:200], why_none[:200])
    write_atomically(folder / EXAMPLES, pack(stored, {}))


def read_examples(folder: Path) -> Examples:
    """Raises `Unreadable`."""
    with unpacked(folder / EXAMPLES, MAX_BYTES) as (_, document, arrays):
        stored = parse(_Stored, document, arrays)
        rows = [*stored.held_out, *stored.training]
        sizes = [sum(_count(column) for _, column in row.all_columns) for row in rows]
        if len(rows) > MAX_ROWS or max(sizes, default=0) > MAX_ROW_VALUES or sum(sizes) > _VALUES_PER_BYTE * MAX_BYTES:
            raise Malformed("are too large", "the examples")
        held_out, training = ([_unpacked(row) for row in rows] for rows in (stored.held_out, stored.training))
        return Examples(held_out, training, stored.evaluation, stored.why_none)


def _evenly(rows: list[_Row], count: int) -> list[_Row]:
    return [rows[(2 * part + 1) * len(rows) // (2 * count)] for part in range(count)]


def _fitting(rows: list[_Row], room: int) -> list[_Row]:
    rows = [
        row for row in rows if _size([row]) <= room and sum(_count(c) for _, c in row.all_columns) <= MAX_ROW_VALUES
    ]
    choices = (_evenly(rows, count) for count in range(min(len(rows), MAX_ROWS // 2), 0, -1))
    return next((chosen for chosen in choices if _size(chosen) <= room), [])


def _size(rows: list[_Row]) -> int:
    # In JSON within JSON, a character can take 14 bytes.
    return sum(
        max(column.values.nbytes, _count(column) // _VALUES_PER_BYTE) + _COLUMN_BYTES + 14 * len(name)
        for row in rows
        for name, column in row.all_columns
    )


def _count(column: _Column) -> int:
    return prod(column.values.shape[:-1]) * column.width if column.width else column.values.size


def _packed(row: Example) -> _Row:
    columns, rejected = ({k: _pack(v) for k, v in part.items()} for part in (row.columns, row.rejected or {}))
    return _Row(columns, row.row, row.is_cut, rejected)


def _unpacked(row: _Row) -> Example:
    parts: list[Columns] = [{k: _unpack(v) for k, v in part.items()} for part in (row.columns, row.rejected)]
    return Example(parts[0], row.row, row.is_cut, parts[1] or None)


def _pack(values: np.ndarray) -> _Column:
    is_float = values.dtype.kind == "f"
    column = _Column(values.astype(np.float32, copy=False) if is_float else values, "")
    column.dtype = column.values.dtype.name
    if values.size <= _EXACT_VALUES:
        return column
    changes = np.flatnonzero((values != values[..., -1:]).reshape(-1, values.shape[-1]).any(0))
    if (width := int(changes[-1]) + 2 if len(changes) else 1) < values.shape[-1]:
        column = replace(column, values=column.values[..., :width], width=values.shape[-1])
    if is_float:
        with np.errstate(all="ignore"):
            return _rounded(column)
    if values.dtype.kind == "i":
        low, high = int(values.min()), int(values.max())
        smallest = next(
            kind for kind in ("i1", "i2", "i4", "i8") if np.iinfo(kind).min <= low <= high <= np.iinfo(kind).max
        )
        column.values = column.values.astype(smallest)
    return column


def _rounded(column: _Column) -> _Column:
    values = column.values
    has_channels = values.ndim == 4 and values.shape[0] * values.shape[1] <= _MAX_CHANNELS
    axes = tuple(range(2 if has_channels else 0, values.ndim))
    low, high = values.min(axes, keepdims=True), values.max(axes, keepdims=True)
    if not np.maximum(-low, high).max() < np.finfo(np.float16).max:
        return column
    step = (high - low) / 255
    if values.ndim > 2 and step.max() <= _MAX_STEP * values.std():
        levels = np.rint((values - low) / np.where(step > 0, step, 1)).astype(np.uint8)
        return replace(column, values=levels, low=low, step=step)
    return replace(column, values=values.astype(np.float16))


def _unpack(column: _Column) -> np.ndarray:
    values = column.values
    if not values.ndim or np.dtype(column.dtype).kind not in "biuf":
        raise Malformed("has a column of an unknown kind", "an example")
    if column.low is not None and column.step is not None:
        values = values * np.broadcast_to(column.step, values.shape) + np.broadcast_to(column.low, values.shape)
    if column.width:
        values = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, column.width - values.shape[-1])], "edge")
    return values.astype(column.dtype)
