"""Splits a batch into its rows, without their padding."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import torch

from trainguard.batches.documents import OFFSET_KEYS, documents, may_mark_boundaries, real_tokens
from trainguard.core.facts.batch import IGNORE, Batch, is_ids_key, is_labels_key
from trainguard.core.facts.setup import ModelFacts
from trainguard.records.answers import answer_start, trained_tokens
from trainguard.records.outputs import as_array
from trainguard.records.sections import Columns, Example

MAX_TOKENS, ANSWER_TOKENS = 4096, 1024
"""A decoder's longer row loses the middle of its prompt and the end of its answer."""
_PACKING_KEYS = ("position_ids", "cache_position", "seq_idx", "max_length_q", "max_length_k", *OFFSET_KEYS)
_SPAN_KEYS = ("start_positions", "end_positions")
_GRID = "image_grid_thw"


class _Place(NamedTuple):
    in_batch: int
    row: int | None
    tokens: np.ndarray | None = None
    """The positions of a packed document."""


class BatchRows:
    """It copies only the rows that are asked for. `why_none` says why a batch cannot be split."""

    def __init__(self, batch: Batch, facts: ModelFacts) -> None:
        self._batch, self._facts, self.why_none = batch, facts, ""
        self._shapes = {key: column.shape for key, column in batch.columns.items() if column.shape}
        ids = self._shapes.get("input_ids", ())
        self._is_decoder = facts.causal and len(ids) == 2 and batch.columns["input_ids"].integer
        for key in _PACKING_KEYS if self._is_decoder else ():
            self._shapes.pop(key, None)
        sizes = Counter(shape[0] for shape in self._shapes.values())
        self._size = ids[0] if ids else max(sizes, key=sizes.__getitem__, default=0)
        is_pair = self._size == 2 * len(batch.rows) if batch.rows else "completion_mask" in self._shapes
        self._is_pair = bool(ids) and is_pair and self._size % 2 == 0 and not any(map(is_labels_key, self._shapes))
        self._places: list[_Place] = []
        if odd := next((key for key in self._shapes if not _is_plain(batch.values[key])), None):
            self.why_none = f"{odd[:80]} is not a plain tensor of real numbers"
            return
        self._places = self._find_places()
        if odd := next((key for key in self._shapes if not self._is_by_row(key)), None):
            self.why_none, self._places = f"the values of {odd[:80]} cannot be assigned to the rows of a batch", []

    def __len__(self) -> int:
        return len(self._places)

    def row(self, number: int) -> int | None:
        """Its index in the dataset, if it is the only row with that index."""
        return self._places[number].row

    def example(self, number: int) -> Example:
        index, row, tokens = self._places[number]
        columns, is_cut = self._cut(self._columns(index, tokens))
        if not self._is_pair:
            return Example(columns, row, is_cut)
        rejected, is_other_cut = self._cut(self._columns(index + self._size // 2, None))
        return Example(columns, row, is_cut or is_other_cut, rejected)

    def _find_places(self) -> list[_Place]:
        batch, count = self._batch, self._size // 2 if self._is_pair else self._size
        places = [_Place(index, batch.rows[index] if len(batch.rows) == count else None) for index in range(count)]
        if not self._is_decoder or self._is_pair or not (may_mark_boundaries(batch) or batch.offsets):
            return places
        key, numbers = documents(batch, real := real_tokens(batch))
        if key is None and batch.offsets:
            numbers = np.searchsorted(batch.offsets, np.arange(real.shape[1]), side="right")[None]
        elif key is None and len(self._shapes.get("attention_mask", ())) <= 2:
            return places
        self._shapes.pop("attention_mask", None)
        for name in [name for name, shape in self._shapes.items() if len(shape) == 1 and batch.columns[name].integer]:
            del self._shapes[name]  # Such as the documents' lengths.
        parts = [
            (index, np.flatnonzero(real[index] & (numbers[index] == document)))
            for index in range(count)
            for document in np.unique(numbers[index][real[index]])
        ]
        rows = batch.rows if len(batch.rows) == len(parts) else [None] * len(parts)
        return [_Place(index, row, tokens) for (index, tokens), row in zip(parts, rows, strict=True)]

    def _is_by_row(self, key: str) -> bool:
        shape, ids = self._shapes[key], self._shapes.get("input_ids")
        if len(self._places) > self._size:
            return shape[:2] == ids
        if self._size == 1:
            return True
        if key != "pixel_values" or not (self._is_decoder and len(shape) < 5):
            return shape[0] == self._size
        # The images of all rows are joined, so each row must have exactly one.
        has_image = np.isin(self._batch.array("input_ids"), list(self._facts.placeholder_ids)).any(1)
        if has_image.any() and not has_image.all():
            return False
        if self._shapes.get(_GRID, ())[:1] == (self._size,):
            return bool(self._batch.array(_GRID).prod(1).sum() == shape[0])
        return shape[0] == self._size

    def _columns(self, index: int, tokens: np.ndarray | None) -> Columns:
        values, parts = self._batch.values, dict.fromkeys(self._shapes, slice(index, index + 1))
        if self._size == 1:
            parts = dict.fromkeys(parts, slice(None))
        elif _GRID in parts and "pixel_values" in parts:
            ends = np.cumsum([0, *self._batch.array(_GRID).prod(1)]).tolist()
            parts["pixel_values"] = slice(ends[index], ends[index + 1])
        columns = {key: as_array(values[key][part].cpu()) for key, part in parts.items()}
        if tokens is None:
            return self._unpadded(columns)
        columns = _selected(columns, self._by_token(columns, "input_ids"), tokens)
        return columns | ({"attention_mask": np.ones_like(columns["input_ids"])} if self._facts.takes_mask else {})

    def _unpadded(self, columns: Columns) -> Columns:
        for key in [key for key in columns if (is_ids_key(key) or key == "input_values") and columns[key].ndim == 2]:
            real = None if key.startswith("decoder_") else self._real(columns, key)
            if real is not None and 0 < len(real) < columns[key].shape[1]:
                columns = _selected(columns, self._by_token(columns, key), real)
                for name in columns.keys() & _SPAN_KEYS:
                    columns[name] = np.maximum(columns[name] - real[0], np.minimum(columns[name], 0))
        labels = columns.get("labels")
        if self._facts.encoder_decoder and self._facts.vocabulary and labels is not None and labels.ndim == 2:
            keys = [k for k, v in columns.items() if k.startswith(("decoder_", "labels")) and v.shape == labels.shape]
            if len(trained := np.flatnonzero(labels[0] != IGNORE)):
                columns = _selected(columns, keys, np.arange(trained[-1] + 1))
        return columns

    def _real(self, columns: Columns, key: str) -> np.ndarray | None:
        """Without a mask the model saw the padding, and only a decoder's outputs do not depend on what follows."""
        mask = columns.get(key.removesuffix("input_ids").removesuffix("input_values") + "attention_mask")
        if mask is not None and mask.shape == columns[key].shape:
            return np.flatnonzero(mask[0] >= 0 if mask.min(initial=0) < 0 else mask[0])
        if not self._is_decoder or key != "input_ids" or (trained := trained_tokens(first_rows(columns))) is None:
            return None
        needed = np.flatnonzero(trained | (columns[key][0] != self._facts.pad_id))
        return np.arange(needed[-1] + 1) if len(needed) else None

    def _by_token(self, columns: Columns, key: str) -> list[str]:
        """The columns that have a value for each token of this one. Others may have the same shape by chance."""
        facts, prefix, shape = self._facts, self._batch.prefix(key), columns[key].shape
        found = [k for k, v in columns.items() if v.shape[:2] == shape and v.ndim < 4 and k != _GRID]
        found = [k for k in found if self._owner(k) == prefix and not k.startswith(("decoder_", "pixel_", "image_s"))]
        has_own_labels = (facts.encoder_decoder and facts.vocabulary) or facts.problem_type is not None
        return [k for k in found if not (is_labels_key(k) and (has_own_labels or key == "input_values"))]

    def _owner(self, key: str) -> str:
        prefixes = (each.removesuffix("input_ids") for each in self._shapes if is_ids_key(each))
        return max((prefix for prefix in prefixes if key.startswith(prefix)), key=len, default="")

    def _cut(self, columns: Columns) -> tuple[Columns, bool]:
        if not self._is_decoder or (size := columns["input_ids"].shape[1]) <= MAX_TOKENS:
            return columns, False
        if len(keys := self._by_token(columns, "input_ids")) < len(columns):  # An image needs all its placeholders.
            return columns, False
        start = answer_start(columns["input_ids"][0], trained_tokens(first_rows(columns))) or 0
        end = min(max(start + ANSWER_TOKENS, MAX_TOKENS), size)
        return _selected(columns, keys, np.r_[: MAX_TOKENS // 4, end - MAX_TOKENS * 3 // 4 : end]), True


def first_rows(columns: Columns) -> Columns:
    """Without the batch's axis, where a column has one."""
    return {key: values[0, ...] if len(values) == 1 else values for key, values in columns.items()}


def _is_plain(tensor: torch.Tensor) -> bool:
    """The operators of another subclass may be the user's code."""
    is_known = type(tensor) is torch.Tensor or type(tensor).__module__.startswith("torchvision.")
    return is_known and not (tensor.is_complex() or tensor.is_quantized or tensor.is_meta)


def _selected(columns: Columns, keys: list[str], positions: np.ndarray) -> Columns:
    return columns | {key: columns[key][:, positions] for key in keys}
