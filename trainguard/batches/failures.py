"""Finds the rows and the column that prevented a batch from being built."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trainguard.checks.batch.facts import ColumnFault
from trainguard.isolation.dry_run import DryRun, Unavailable, UserCodeError, user_code


def failing_alone(attempt: Callable[[Any], Any], items: Sequence[Any]) -> list[int]:
    """The indices of the items for which the attempt raises in a dry run. Empty if no dry run is possible."""

    def fails(item: Any) -> bool:
        try:
            with user_code():
                attempt(item)
        except UserCodeError:
            return True
        return False

    try:
        return DryRun().run(lambda: [place for place, item in enumerate(items) if fails(item)])
    except Unavailable:
        return []


def column_fault(rows: Sequence[Any], error: str) -> tuple[ColumnFault, list[int]] | None:
    """The likeliest reason why these rows do not collate, and the indices of the faulty rows."""
    if not all(isinstance(row, Mapping) for row in rows):
        return None
    keys = list(dict.fromkeys(key for row in rows for key in row))
    # A column that the error names comes first, and those that tokenizers pad come last.
    keys.sort(key=lambda key: (f"`{key}`" not in error and f"'{key}'" not in error, key in _PADDED))
    for key in keys:
        if places := [i for i, row in enumerate(rows) if key in row and _holds_none(row[key])]:
            return ColumnFault(str(key), "none"), places
        if places := [i for i, row in enumerate(rows) if key not in row]:
            return ColumnFault(str(key), "missing"), places
    if not any(word in error for word in ("length", "size", "shape", "tensor", "dimension")):
        return None
    for key in keys:
        if places := [i for i, row in enumerate(rows) if isinstance(row[key], str)]:
            if str(key) in error or "'str'" in error:
                return ColumnFault(str(key), "text"), places
            continue
        shapes = [_shape(row[key]) for row in rows]
        usual = Counter(shapes).most_common(1)[0][0]
        if places := [i for i, shape in enumerate(shapes) if shape != usual]:
            sizes = " and ".join("x".join(map(str, shape)) or "scalar" for shape in (usual, shapes[places[0]]))
            return ColumnFault(str(key), "ragged", sizes), places
    return None


_PADDED = ("input_ids", "attention_mask", "token_type_ids", "special_tokens_mask")


def _holds_none(value: Any) -> bool:
    return value is None or (isinstance(value, list) and any(map(_holds_none, value)))


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, list | tuple):
        return (len(value), *(_shape(value[0]) if value else ()))
    return tuple(getattr(value, "shape", ()))
