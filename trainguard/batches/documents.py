"""Reads from a batch which tokens are padding, and where its packed documents begin."""

from typing import Any

import numpy as np
import torch

from trainguard.core.facts.batch import Batch

OFFSET_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "cu_seq_lens", "cu_seqlens")
_SEGMENT_KEYS = ("seq_idx", "segment_ids", "document_ids", "sequence_ids")


def real_tokens(batch: Batch) -> np.ndarray:
    shape, mask = batch.columns["input_ids"].shape, batch.values.get("attention_mask")
    if mask is not None and mask.shape == shape:
        return batch.mask("attention_mask")
    visible = visible_pairs(mask, shape)
    return np.ones(shape, bool) if visible is None else visible.any(1).numpy()


def may_mark_boundaries(batch: Batch) -> bool:
    mask = batch.values.get("attention_mask")
    has_structure = mask is not None and (mask.ndim > 2 or bool((mask > 1).any()))
    return has_structure or any(key in batch.values for key in ("position_ids", *OFFSET_KEYS, *_SEGMENT_KEYS))


def documents(batch: Batch, real: np.ndarray) -> tuple[str | None, np.ndarray]:
    """The key that marks boundaries between real tokens, if any, and each position's document within its row."""
    inside = real[:, 1:] & real[:, :-1]
    for key in ("position_ids", *OFFSET_KEYS, *_SEGMENT_KEYS, "attention_mask"):
        if (value := batch.values.get(key)) is None:
            continue
        if key in OFFSET_KEYS:
            starts = np.isin(np.arange(real.size), value.tolist()).reshape(real.shape)[:, 1:]
        elif key == "attention_mask" and (visible := visible_pairs(value, real.shape)) is not None:
            starts = (~visible.diagonal(-1, 1, 2)).numpy()
        elif value.shape != real.shape or (value.is_floating_point() and key != "attention_mask"):
            continue
        elif key == "position_ids":
            # Padding that no mask covers often has position 0 throughout; a document counts up from its start.
            steps = np.diff(positions := batch.array(key), append=-1)
            starts = (steps[:, :-1] < 0) & (steps[:, 1:] == 1) & (positions[:, 1:] <= positions[:, :1] + 2)
        elif key == "segment_ids" and not (value > 1).any():
            continue  # Two segments are a sentence pair.
        else:
            starts = (value[:, 1:] != value[:, :-1]).cpu().numpy()
        if (starts := starts & inside).any():
            return key, np.pad(starts, ((0, 0), (1, 0))).cumsum(1)
    return None, np.zeros(real.shape, int)


def square_mask(mask: Any, shape: tuple[int, ...]) -> torch.Tensor | None:
    if mask is None or mask.ndim not in (3, 4) or mask.shape[-2:] != (shape[1],) * 2 or len(mask) not in (1, shape[0]):
        return None
    return mask.cpu().expand(shape[0], *mask.shape[1:])


def visible_pairs(mask: Any, shape: tuple[int, ...]) -> torch.Tensor | None:
    if (square := square_mask(mask, shape)) is None:
        return None
    additive = square.is_floating_point() and bool(square.min() < 0 or square.max() == 0)
    visible = square > -1e3 if additive else square != 0
    return visible.any(1) if visible.ndim == 4 else visible
