"""Measures a batch. This runs on every batch, so it makes as few calls as it can."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from trainguard.facts.batch import IGNORE, Batch, Column, is_labels_key

INTEGERS = frozenset({torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8})
_lowest, _highest = np.minimum.reduce, np.maximum.reduce
_UNSIGNED = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64}


def tensors_of(batch: Any, prefix: str = "") -> dict[str, torch.Tensor]:
    """The batch's tensors by key; nested mappings give dotted keys. Empty for a batch that is no mapping."""
    found: dict[str, torch.Tensor] = {}
    if type(batch) is dict or isinstance(batch, Mapping):
        for key, value in batch.items():
            if isinstance(value, torch.Tensor):
                found[key if type(key) is str and not prefix else f"{prefix}{key}"] = value
            elif isinstance(value, Mapping):
                found |= tensors_of(value, f"{prefix}{key}.")
    return found


def measure(tensors: Mapping[str, torch.Tensor]) -> dict[str, Column]:
    columns = {}
    for key, tensor in tensors.items():
        shape = tuple(tensor.shape)
        integer = tensor.dtype in INTEGERS
        role = _role(key)
        if not integer or role == "other" or 0 in shape:
            columns[key] = Column(shape, integer)
            continue
        values = (tensor if tensor.is_cpu else tensor.cpu()).numpy()
        low, high = int(_lowest(values, None)), int(_highest(values, None))
        if low == IGNORE and role == "labels":
            # Read as unsigned, the largest value is the negative one nearest to zero.
            nearest = int(_highest(values.view(_UNSIGNED[values.itemsize]), None)) - (1 << 8 * values.itemsize)
            low = 0 if nearest == IGNORE else nearest
        columns[key] = Column(shape, True, low, high)
    return columns


def batch_facts(
    batch: Any, columns: dict[str, Column] | None = None, rows: tuple[int, ...] = (), offsets: tuple[int, ...] = ()
) -> Batch:
    values = {
        key: tensor if tensor.is_cpu or tensor.is_floating_point() else tensor.cpu()
        for key, tensor in tensors_of(batch).items()
    }
    return Batch(measure(values) if columns is None else columns, values, rows, offsets)


@lru_cache(maxsize=256)
def _role(key: str) -> str:
    if key.endswith(("mask", "masks", "pixel_values")):
        return "other"
    return "labels" if is_labels_key(key) else "indices"
