"""Undoes a collator's writes to the dataset, while still giving the collator the original row objects.

The rows are saved before the call, and restored afterwards if the collator changed something that the dataset keeps.
Large arrays are not copied, except in the first batch and once the collator is known to write.

A write is left in place if the dataset cannot be shown to keep the row: in a stream that stores its rows outside its
attributes, or with `GuardedCollator` and batches of one row. Arrow datasets without a transform build their rows anew,
and need no restoring.
"""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Collection, Iterable
from sys import getrefcount
from typing import Any

import numpy as np
import torch

from trainguard.compat.torch_.tensors import base_of, is_plain, version
from trainguard.core.facts.batch import is_labels_key
from trainguard.isolation.dry_run import DryRun, Unavailable, user_code

ALWAYS_COPIED_BYTES = 1 << 17
FIRST_COPIED_BYTES = 1 << 24
_MAX_DEPTH, _MAX_NESTED, _MAX_ITEMS, _SAMPLED_ELEMENTS = 3, 256, 1 << 18, 256
_NUMBERS = frozenset({int, float, bool, type(None)})
_SCALARS = _NUMBERS | {str}
_MUTABLE = (list, dict, UserDict, tuple, torch.Tensor, np.ndarray)


class _Entry:
    __slots__ = ("depth", "key", "parent", "place", "references", "saved", "value")
    value: Any
    saved: Any
    """A shallow copy. For a large array, a fingerprint that changes when it is written: see `_fingerprint`."""
    parent: "_Entry | None"
    depth: int
    place: int
    key: Any
    references: int
    """The reference count, without the references from within these rows."""


class RowSnapshot:
    """Only the `columns` are saved, if any are given. Arrays of up to `copied_bytes` are copied."""

    def __init__(
        self, rows: list[Any], columns: Collection[str] | None, copied_bytes: float, *, counted: bool = True
    ) -> None:
        self._count, self._counted = len(rows), counted
        self._entries: dict[int, _Entry] = {}
        entries = self._entries
        pending: list[tuple[_Entry | None, Iterable[tuple[Any, Any]]]] = [(None, enumerate(rows))]
        for parent, items in pending:
            depth = 0 if parent is None else parent.depth + 1
            for key, value in items:
                if not isinstance(value, _MUTABLE) or (depth == 1 and columns is not None and key not in columns):
                    continue
                if (entry := entries.get(id(value))) is not None:
                    entry.references -= 1
                    continue
                entries[id(value)] = entry = _Entry()
                entry.references = getrefcount(value)
                entry.value, entry.saved, entry.parent, entry.depth = value, None, parent, depth
                entry.place, entry.key = (key, None) if parent is None else (parent.place, parent.key)
                if depth == 1 and parent is not None and not isinstance(parent.value, list | tuple):
                    entry.key = key
                if isinstance(value, list | tuple):
                    if value and isinstance(value[0], _MUTABLE) and depth < _MAX_DEPTH and len(value) <= _MAX_NESTED:
                        pending.append((entry, enumerate(value)))
                    elif type(value) is list and len(value) <= _MAX_ITEMS:
                        entry.saved = value.copy()
                elif isinstance(value, dict | UserDict):
                    data = value if isinstance(value, dict) else value.data
                    if depth < _MAX_DEPTH and len(data) <= _MAX_NESTED:
                        pending.append((entry, dict.items(data)))
                else:
                    entry.saved = _save_array(value, copied_bytes)
            if parent is not None and not isinstance(container := parent.value, tuple):
                parent.saved = list(container) if isinstance(container, list) else dict(items)

    def changed(self) -> list[_Entry]:
        found = []
        for entry in self._entries.values():
            value, saved = entry.value, entry.saved
            try:
                if saved is None or (type(value) is type(saved) and type(value) in (list, dict) and value == saved):
                    continue
            except (RuntimeError, ValueError):
                pass  # A value has been replaced by an array, which has no truth value.
            if _differs(value, saved):
                found.append(entry)
        return found

    def is_kept(self, entry: _Entry, dataset: Any, *, streamed: bool) -> bool | None:
        """Whether the dataset keeps the value, so that a change to it would last. None if this row cannot show it."""
        if dataset is not None and _holds(dataset, entry.value):
            return True
        if streamed:
            return False  # A stream has rows in its buffers for a while, so references to them say nothing.
        if entry.place == self._count - 1 or not self._counted:
            return None  # A suspended generator still holds a reference to its last row.
        if (base := _base(entry.value)) is not None:
            views = [other.value.nbytes for other in self._entries.values() if _base(other.value) is base]
            if len(views) > 1 and base.nbytes > self._count * max(views):
                return True  # The rows are slices of an array that holds more than this batch.
        step: _Entry | None = entry
        while step is not None and step.references <= _UNSHARED_REFERENCES[step.depth > 0]:
            step = step.parent
        return step is not None

    def original(self, value: Any, new_list: Callable[[Any], list[Any]] = list) -> Any:
        """A copy of the value as it was before the call."""

        def saved_value(part: Any) -> Any:
            entry = self._entries.get(id(part))
            return part if entry is None or entry.saved is None or isinstance(entry.saved, int | bytes) else entry.saved

        return _copy(value, new_list, saved_value, _MAX_DEPTH + 1)


class FlatRows:
    """A cheaper snapshot, for rows that are plain dicts of numbers, strings and flat lists, as most are."""

    def __init__(self, rows: list[Any]) -> None:
        parts: list[Any] = []
        copies: list[Any] = []
        self.fits = False
        for row in rows:
            if type(row) is not dict:
                return
            for value in row.values():
                if type(value) is list and 0 < len(value) <= _MAX_ITEMS and type(value[0]) in _SCALARS:
                    parts.append(value)
                    copies.append(value[:])
                elif type(value) not in _SCALARS:
                    return
            parts.append(row)
            copies.append({**row})
        self._rows, self._parts, self._copies, self.fits = rows[:], parts, copies, True

    def if_changed(self, columns: Collection[str] | None) -> RowSnapshot | None:
        """The full snapshot of the rows as they were, without reference counts. None if nothing changed."""
        try:
            if self._parts == self._copies:
                return None
        except (RuntimeError, ValueError):
            pass  # A value has been replaced by an array, which has no truth value.
        now = [part.copy() for part in self._parts]
        _refill(self._parts, self._copies)
        snapshot = RowSnapshot(self._rows, columns, 0, counted=False)
        _refill(self._parts, now)
        return snapshot


def _refill(containers: list[Any], contents: list[Any]) -> None:
    for container, content in zip(containers, contents, strict=True):
        container.clear()
        (container.extend if type(container) is list else container.update)(content)


def column_of(entry: _Entry) -> Any:
    """The column that was changed: the one that the value is in, or for a row, the first key that was rebound."""
    if entry.key is not None or not isinstance(entry.saved, dict):
        return entry.key
    return next(key for key in entry.saved if not _is_unchanged(entry.value, key, entry.saved[key]))


def is_read_again(value: Any, dataset: Any, row: int) -> bool:
    """Whether a second read of the row, in a dry run, returns the same object."""

    def read_again() -> bool:
        with user_code():
            return _holds(dataset[row], value)

    try:
        return DryRun().run(read_again)
    except Unavailable:
        return False


def restore(entry: _Entry) -> bool:
    """False if the value was too large to have been copied."""
    value, saved = entry.value, entry.saved
    if isinstance(saved, int | bytes) or getattr(value, "shape", None) != getattr(saved, "shape", None):
        return False
    if isinstance(saved, dict):
        dict.update(value if isinstance(value, dict) else value.data, saved)
    elif isinstance(saved, list):
        value[:] = saved
    else:
        (value.detach() if isinstance(value, torch.Tensor) else value)[...] = saved
    return True


def detached(batch: Any) -> Any:
    """A copy of a batch that shares nothing with its rows, so that restoring those leaves it as it is."""
    return copy.deepcopy(batch) if dataclasses.is_dataclass(batch) else _copy(batch, list, lambda part: part, 6)


def _copy(value: Any, new_list: Callable[[Any], list[Any]], saved_value: Callable[[Any], Any], depth: int) -> Any:
    content = saved_value(value)
    if isinstance(content, torch.Tensor):
        return content.clone()
    if isinstance(content, np.ndarray):
        return content.copy(order="K")
    if depth and type(value) in (list, tuple):
        nested = content and isinstance(content[0], _MUTABLE)
        items = [_copy(item, new_list, saved_value, depth - 1) for item in content] if nested else content
        return new_list(items) if type(value) is list else tuple(items)
    if depth and isinstance(value, dict | UserDict):
        mapping = copy.copy(value)
        for key, item in content.items():
            mapping[key] = _copy(item, new_list, saved_value, depth - 1)
        return mapping
    return value


def _save_array(value: Any, copied_bytes: float) -> Any:
    if isinstance(value, np.ndarray):
        return None if value.dtype.hasobject else value.copy() if value.nbytes <= copied_bytes else _fingerprint(value)
    if not is_plain(value):
        return None
    return value.detach().clone() if value.is_cpu and value.nbytes <= copied_bytes else _fingerprint(value)


def _fingerprint(value: Any) -> int | bytes:
    """A tensor's version counter. An array has none, so a sample of its elements is used."""
    return (
        version(value)
        if isinstance(value, torch.Tensor)
        else value.flat[:: value.size // _SAMPLED_ELEMENTS + 1 | 1].tobytes()
    )


def _differs(value: Any, saved: Any) -> bool:
    if isinstance(saved, int | bytes):
        return _fingerprint(value) != saved
    if isinstance(saved, dict):  # A key that was added replaces nothing, and may be the collator's cache.
        return not all(_is_unchanged(value, key, item) for key, item in saved.items())
    if isinstance(saved, list):
        return len(value) != len(saved) or not all(map(_is_same, value, saved))
    if value.shape != saved.shape or isinstance(saved, np.ndarray):
        return bool(value.shape != saved.shape or value.tobytes() != saved.tobytes())
    return not (torch.equal(value, saved) or bool(((value == saved) | (value.isnan() & saved.isnan())).all()))


def _is_unchanged(mapping: Any, key: Any, item: Any) -> bool:
    data = mapping if isinstance(mapping, dict) else mapping.data
    if key not in data:
        return False
    now = dict.__getitem__(data, key)
    if type(item) is list and isinstance(now, torch.Tensor | np.ndarray):  # Converted once, to save doing it again.
        return _is_converted(now, item)
    # A number other than a label is a counter or score that the collator updates on purpose.
    return _is_same(now, item) or ({type(now), type(item)} <= _NUMBERS and not is_labels_key(str(key)))


def _is_converted(array: Any, values: list[Any]) -> bool:
    try:
        return bool(np.shape(values) == array.shape and np.allclose(array.tolist(), values, rtol=1e-7, equal_nan=True))
    except (TypeError, ValueError):
        return False


def _is_same(now: Any, before: Any) -> bool:
    if now is before or type(now) is not type(before):
        return now is before
    if type(now) is list:
        return len(now) == len(before) and all(map(_is_same, now, before))
    if isinstance(now, torch.Tensor | np.ndarray):
        return not _differs(now, before)
    return type(now) in (int, float, str) and now == before


def _base(value: Any) -> Any:
    base = base_of(value) if isinstance(value, torch.Tensor) else getattr(value, "base", None)
    return base if isinstance(base, torch.Tensor | np.ndarray) else None


def _holds(owner: Any, value: Any, depth: int = 5) -> bool:
    """Whether the value, or its memory, is among the owner's attributes."""
    if owner is value or (isinstance(owner, torch.Tensor | np.ndarray) and _same_memory(owner, value)):
        return True
    if isinstance(owner, list | tuple):
        parts: Iterable[Any] = owner if owner and isinstance(owner[0], _MUTABLE) else ()
    else:
        parts = (owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})).values()
    return depth > 0 and any(_holds(part, value, depth - 1) for part in parts)


def _same_memory(first: Any, second: Any) -> bool:
    if not isinstance(second, torch.Tensor | np.ndarray):
        return False
    try:
        first, second = (np.from_dlpack(part) if isinstance(part, torch.Tensor) else part for part in (first, second))
        return bool(np.may_share_memory(first, second))
    except (TypeError, RuntimeError, BufferError):
        return False


# What `references` is for a row, and for a value, that nothing else refers to. It depends on the interpreter.
_UNSHARED_REFERENCES = [entry.references for entry in RowSnapshot([{"input_ids": []}], None, 0)._entries.values()]
