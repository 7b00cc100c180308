"""Locates an out-of-range value in its batch."""

from typing import Any

import numpy as np

from trainguard.core.facts.batch import IGNORE
from trainguard.core.facts.forward import IndexOutOfRange


def locate(index: IndexOutOfRange) -> tuple[tuple[int, ...], dict[str, Any]]:
    """The rows that hold the value, and as evidence its column, and the position and row where it comes first."""
    batch, key = index.batch, index.key
    if key is None:
        return batch.rows, {}
    values = np.atleast_1d(batch.array(key))
    hits = np.argwhere(values == index.value)
    if not len(hits):
        return batch.rows, {"column": key}
    position = int(hits[0][-1])
    if batch.offsets:
        position -= max(offset for offset in batch.offsets if offset <= position)
    outside = ((values < 0) | (values >= index.limit)) & ((values != IGNORE) | (index.value == IGNORE))
    rows = batch.rows_at(key, values == index.value) + batch.rows_at(key, outside)
    if values.ndim < 2:
        return rows, {"column": key}
    first = np.zeros(values.shape, bool)
    first[tuple(hits[0])] = True
    owner = batch.rows_at(key, first)
    return rows, {"column": key, "position": position} | ({"row": owner[0]} if len(owner) == 1 else {})


def where_in_batch(evidence: dict[str, Any]) -> str:
    column = f" in {evidence['column']}" if "column" in evidence else ""
    position = f" at position {evidence['position']}" if "position" in evidence else ""
    return column + position + (f" of row {evidence['row']}" if "row" in evidence else "")
