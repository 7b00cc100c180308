"""A batch's rows before collation: copying them, and saying what is wrong with them or was done to them."""

import copy
import sys
from collections import Counter, UserDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trainguard.compat.torch_.tensors import base_of
from trainguard.facts.batch import ColumnFault

_NESTED = (list, dict, UserDict, tuple, torch.Tensor, np.ndarray)


def copy_rows(value: Any, new_list: Callable[[Any], list[Any]] = list) -> Any:
    """A copy of every container, tensor and array. Anything else, such as an image, is shared."""
    kind = type(value)
    if kind is dict:
        return {key: copy_rows(item, new_list) for key, item in value.items()}
    if kind is list:
        nested = value and isinstance(value[0], _NESTED)
        return new_list([copy_rows(item, new_list) for item in value] if nested else value)
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, np.ndarray):
        return value.copy(order="K")
    if kind is tuple:
        return tuple(copy_rows(item, new_list) for item in value)
    if isinstance(value, dict | UserDict):
        twin = copy.copy(value)
        twin.update(copy_rows(dict(value), new_list))
        return twin
    return value


def same(before: Any, after: Any) -> bool:
    """Whether a copy made by `copy_rows` still equals its original."""
    if before is after:
        return True
    if isinstance(before, list | tuple):
        if not isinstance(after, list | tuple):
            return False
        if before and isinstance(before[0], _NESTED):
            return len(before) == len(after) and all(map(same, before, after))
        return bool(before == after)
    if isinstance(before, torch.Tensor):
        if not isinstance(after, torch.Tensor) or before.shape != after.shape or before.dtype != after.dtype:
            return False
        return torch.equal(before, after) or bool(((before == after) | (before.isnan() & after.isnan())).all())
    if isinstance(before, np.ndarray):
        return isinstance(after, np.ndarray) and before.shape == after.shape and before.tobytes() == after.tobytes()
    if isinstance(before, Mapping):
        if not isinstance(after, Mapping) or before.keys() != after.keys():
            return False
        return all(same(item, after[key]) for key, item in before.items())
    return type(before) is type(after) and bool(before == after)


class Handout:
    """Copies of a batch's rows for the collator, and what it did to them."""

    def __init__(self, rows: Sequence[Any]) -> None:
        self._originals = rows
        self.copies = copy_rows(rows)
        # The collator may reorder the list and rebind keys, so the copies are remembered apart from both.
        self._handed = [(row, dict(row) if isinstance(row, Mapping) else None) for row in self.copies]

    def changes(self) -> list[tuple[int, Any | None, bool]]:
        """For each change: the row's place, the column, and whether it was made inside the value."""
        found: list[tuple[int, Any | None, bool]] = []
        for place, (original, (row, values)) in enumerate(zip(self._originals, self._handed, strict=True)):
            if values is None:
                if not same(original, row):
                    found.append((place, None, True))
                continue
            for key, value in values.items():
                if not same(original[key], value):
                    found.append((place, key, True))
                elif key not in row or not same(value, row[key]):
                    found.append((place, key, False))
        return found


def shares_state(first: Any, second: Any) -> bool:
    """Whether a write inside one of two reads of a value would show in the other."""
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return first.data_ptr() == second.data_ptr()
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return bool(np.may_share_memory(first, second))
    if first is not second and isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return any(isinstance(a, _NESTED) and shares_state(a, b) for a, b in zip(first, second, strict=False))
    return first is second


def held_by(owner: Any, value: Any, depth: int = 5) -> bool:
    """Whether a stream keeps the value in its attributes, rather than building it goes."""
    if owner is value or (isinstance(owner, torch.Tensor | np.ndarray) and _same_memory(owner, value)):
        return True
    if isinstance(owner, list | tuple):
        parts: Iterable[Any] = owner if owner and isinstance(owner[0], _NESTED) else ()
    else:
        parts = (owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})).values()
    return depth > 0 and any(held_by(part, value, depth - 1) for part in parts)


def held_elsewhere(rows: Sequence[Any], place: int, key: Any | None, inside: bool) -> bool:
    """Whether anything besides the batch refers to the row or value, for a batch whose data set is unknown."""
    if place == len(rows) - 1:
        return False  # A suspended generator may still have its latest row in hand.
    if sys.getrefcount(rows[place]) > 2 or (key is not None and inside and sys.getrefcount(rows[place][key]) > 2):
        return True
    value = rows[place] if key is None else rows[place][key]
    base = base_of(value) if isinstance(value, torch.Tensor) else getattr(value, "base", None)
    return inside and hasattr(base, "nbytes") and base.nbytes > len(rows) * value.nbytes  # type: ignore[union-attr]


def _same_memory(first: Any, second: Any) -> bool:
    if not isinstance(second, torch.Tensor | np.ndarray):
        return False
    try:
        return bool(np.may_share_memory(np.asarray(first), np.asarray(second)))
    except (TypeError, RuntimeError):
        return False


def column_fault(rows: Sequence[Any], error: str) -> tuple[ColumnFault, list[int]] | None:
    """The likeliest reason why these rows do not collate, and the places of the rows at fault."""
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
