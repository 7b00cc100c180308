"""Compares the rows of a dataset with the batch that was built from them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any
from zlib import crc32

import numpy as np
import torch
from torch.utils.data import get_worker_info

from trainguard.checks.labels.facts import DroppedColumns, IgnoredMask, WorkerBatch
from trainguard.core.facts.batch import IGNORE

MASKS = ("labels", "assistant_masks", "assistant_mask", "completion_mask", "loss_mask")
"""The columns in which a row may say which of its tokens to train on."""

_USUAL = {"input_ids", "labels", "attention_mask", "position_ids", "seq_idx"}
_SHOWN_TOKENS = 8
_DEPTH = 6


def dropped_columns(row: Any, kept: Collection[str] | None, batch: Any) -> Iterator[DroppedColumns]:
    if kept is None or not isinstance(row, dict) or not isinstance(batch, Mapping):
        return
    if dropped := tuple(str(key) for key, value in row.items() if key not in kept and _is_numeric(value)):
        yield DroppedColumns(dropped, tuple(map(str, batch)))


def ignored_masks(
    rows: Sequence[Any],
    tensors: Mapping[str, torch.Tensor],
    kept: Collection[str] | None,
    numbers: tuple[int, ...],
    location: str | None,
) -> Iterator[IgnoredMask]:
    ids, labels = tensors.get("input_ids"), tensors.get("labels")
    if ids is None or labels is None or ids.ndim != 2 or ids.shape != labels.shape or ids.is_floating_point():
        return
    if labels.is_floating_point() or not rows or not all(isinstance(row, Mapping) for row in rows):
        return
    tokens = np.from_dlpack(ids.detach().cpu()).astype(np.int64)
    trained = np.from_dlpack(labels.detach().cpu()) == tokens
    # Labels that were built beside a completion mask have already decided whether it applies.
    for column in (key for key in MASKS if key in rows[0] and (key != "completion_mask" or "labels" not in rows[0])):
        lost, marked, shown = [], 0, ()
        for place, row in enumerate(rows):
            span = slice(place, place + 1) if len(tokens) == len(rows) else slice(None)
            if (found := _prompt(row, column, tokens[span])) is not None:
                marked += 1
                if trained[span].ravel()[found].mean() > 0.5:
                    lost.append(place)
                    shown = shown or tuple(tokens[span].ravel()[found[:_SHOWN_TOKENS]].tolist())
        if lost:
            others = any(key not in _USUAL and value.shape[:2] == ids.shape for key, value in tensors.items())
            at_fault = tuple(numbers[place] for place in lost) if numbers else ()
            removed = kept is not None and column not in kept
            yield IgnoredMask(column, at_fault, len(lost), marked, shown, removed, others, location)
            return


def worker_batch(rows: Any, number: int) -> Iterator[WorkerBatch]:
    worker = get_worker_info()
    if worker is None or worker.num_workers < 2 or type(rows) is not list:
        return
    try:
        digests = tuple(_digest(row, 0, _DEPTH) for row in rows)
    except (TypeError, RuntimeError):
        return  # Rows that cannot be hashed completely cannot be shown to be equal.
    yield WorkerBatch(worker.seed - worker.id, worker.id, worker.num_workers, number, digests)


def _prompt(row: Mapping[str, Any], column: str, tokens: np.ndarray) -> np.ndarray | None:
    """The positions, in the flattened `tokens`, of the tokens that the row masks before its last target."""
    ids, mask = _integers(row.get("input_ids")), _integers(row.get(column))
    if ids is None or mask is None or ids.shape != mask.shape:
        return None
    wanted = mask != (IGNORE if column == "labels" else 0)
    if not wanted.any() or (column == "labels" and (mask != ids)[wanted].any()):
        return None
    masked = ~wanted
    if (visible := _integers(row.get("attention_mask"))) is not None and visible.shape == ids.shape:
        masked &= visible != 0
    # The first token is never a target, and repeats of it are left padding.
    masked[: max(int((ids != ids[0]).argmax()), 1)] = False
    end = min(int(np.flatnonzero(wanted)[-1]) + 1, tokens.shape[1])
    start = tokens.tobytes().find(ids[:end].tobytes())
    if start < 0 or start % tokens.itemsize or not masked[:end].any():
        return None
    return start // tokens.itemsize + np.flatnonzero(masked[:end])


def _integers(value: Any) -> np.ndarray | None:
    if not _is_numeric(value):
        return None
    try:
        array = np.asarray(value.to("cpu", torch.int64, copy=True) if isinstance(value, torch.Tensor) else value)
        return array.astype(np.int64) if array.ndim == 1 and array.size else None
    except (TypeError, ValueError, RuntimeError):
        return None


def _is_numeric(value: Any) -> bool:
    for _ in range(_DEPTH):
        if isinstance(value, list | tuple) and value:
            value = value[0]
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, int | float | torch.Tensor)


def _digest(value: Any, so_far: int, depth: int) -> int:
    if depth == 0:
        raise TypeError("nested too deeply")
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, torch.Tensor):
        value = np.from_dlpack(value.detach().cpu().contiguous().flatten().view(torch.uint8))
    if isinstance(value, list | tuple) and not {int, float, str}.issuperset(map(type, value)):
        for item in value:
            so_far = _digest(item, so_far, depth - 1)
        return so_far
    if value is None or isinstance(value, list | tuple | int | float | str | bytes):
        return crc32(ascii(value).encode(), so_far)
    if hasattr(value, "tobytes") and getattr(value, "dtype", None) != np.dtype(object):
        return crc32(value.tobytes(), so_far)
    raise TypeError(type(value).__name__)
