"""Measures a batch. This runs on every batch, so it makes as few calls as it can."""

import ctypes
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, strided

from trainguard.core.facts.batch import IGNORE, Batch, Column, Role, is_ids_key, is_labels_key

INTEGERS = {getattr(torch, name): np.dtype(name) for name in ("int64", "int32", "int16", "int8", "uint8")}
_UNSIGNED = {dtype: (np.dtype(f"u{each.itemsize}"), np.iinfo(each).max) for dtype, each in INTEGERS.items()}
PARTS = "batch."
"""The key prefix for tensors in a tuple or dataclass, where the model's argument names are unknown."""
_MAX_PARTS = 8
"""A longer sequence is a list of rows, which has no columns."""
_RawBytes: Any = ctypes.c_char * (1 << 46)
_new = tuple.__new__  # A named tuple's own constructor is a function in Python.


def batch_facts(inputs: Any, rows: tuple[int, ...] = (), offsets: tuple[int, ...] = (), prefix: str = "") -> Batch:
    """Describes the dense tensors in a mapping. Nested mappings give dotted keys."""
    columns: dict[str, Column] = {}
    values: dict[str, Tensor] = {}
    for key, tensor in inputs.items() if type(inputs) is dict or isinstance(inputs, Mapping) else ():
        if not isinstance(tensor, Tensor):
            if isinstance(tensor, Mapping):
                inner = batch_facts(tensor, prefix=f"{prefix}{key}.")
                columns, values = columns | inner.columns, {**values, **inner.values}
            continue
        if tensor.is_nested or tensor.layout is not strided:
            continue
        name = key if type(key) is str and not prefix else f"{prefix}{key}"
        shape, dtype, role = tuple(tensor.shape), tensor.dtype, _role_of(name)
        integer, low, high = dtype in INTEGERS, None, None
        if not tensor.is_cpu and not dtype.is_floating_point:
            tensor = tensor.cpu()
        if integer and role != "other" and 0 not in shape:
            unsigned, largest = _UNSIGNED[dtype]
            # After `Tensor.numpy` the tensor could never be resized, and DLPack is slower than all the checks.
            if type(tensor) is Tensor and tensor.is_contiguous() and (address := tensor.data_ptr()):
                array = np.frombuffer(_RawBytes.from_address(address), unsigned, tensor.numel())
            else:
                array = tensor.clone().numpy().view(unsigned)
            # Read as unsigned, the largest value is the negative one nearest to zero, if there is any.
            low, high = 0, array.item(place := array.argmax())
            if high > largest:
                array = array.view(INTEGERS[dtype])
                low, high, nearest = array.item(array.argmin()), array.item(array.argmax()), array.item(place)
                if low == IGNORE and role == "labels":
                    low = 0 if nearest == IGNORE else nearest
        columns[name], values[name] = _new(Column, (shape, integer, role, low, high)), tensor
    if not (columns or prefix):
        return batch_facts(_as_dicts([inputs] if isinstance(inputs, Tensor) else inputs), rows, offsets, PARTS)
    return Batch(columns, values, rows, offsets)


def columns_in(inputs: Any, batch: Batch) -> dict[str, Tensor]:
    """The input tensors, on their current device, for those columns of the batch that have a value range."""
    are_parts = next(iter(batch.columns), "").startswith(PARTS)
    tree = _as_dicts([inputs] if isinstance(inputs, Tensor) else inputs) if are_parts else inputs
    found, pending = {}, [(PARTS if are_parts else "", tree)]
    while pending:
        prefix, mapping = pending.pop()
        for key, value in mapping.items() if isinstance(mapping, Mapping) else ():
            column = batch.columns.get(name := f"{prefix}{key}")
            if not isinstance(value, Tensor):
                pending.append((f"{name}.", value))
            elif column is not None and column.high is not None:
                found[name] = value
    return found


def _as_dicts(value: Any, depth: int = 3) -> Any:
    """With dicts in place of short sequences and dataclasses."""
    if depth and isinstance(value, Mapping):
        parts = dict(value)
    elif depth and isinstance(value, tuple | list) and len(value) <= _MAX_PARTS:
        parts = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    elif depth and is_dataclass(value):
        parts = {field.name: getattr(value, field.name, None) for field in fields(value)}
    else:
        return value
    return {name: _as_dicts(part, depth - 1) for name, part in parts.items()}


@lru_cache(maxsize=256)
def _role_of(key: str) -> Role:
    if key.endswith(("mask", "masks", "pixel_values")):
        return "other"
    return "labels" if is_labels_key(key) else "ids" if is_ids_key(key) else "indices"


def copy_to(batch: Any, device: torch.device | str = "cpu") -> Any:
    """A copy of the batch that a model may modify."""
    if isinstance(batch, Tensor):
        return batch.detach().to(device, copy=True)
    if isinstance(batch, Mapping):
        return {key: copy_to(value, device) for key, value in batch.items()}
    return [copy_to(item, device) for item in batch] if type(batch) is list else batch
