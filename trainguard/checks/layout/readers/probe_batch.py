"""Takes a few short rows from a real batch, keeping its keys, padding side, masks and document boundaries."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trainguard.batches.documents import OFFSET_KEYS, documents, real_tokens, square_mask, visible_pairs
from trainguard.core.facts.batch import IGNORE, Batch
from trainguard.core.facts.setup import ModelFacts

WIDTH = 11
MIN_WIDTH = 4

MEDIA = ("pixel_", "image_", "video_", "audio_", "input_features")


@dataclass(frozen=True)
class ProbeBatch:
    inputs: dict[str, Any]
    real: torch.Tensor
    """(rows, width): the tokens that are not padding. If any row is padded, the last row is."""
    second: torch.Tensor
    """(rows, width): the tokens of a row's second document. If any row has two documents, the first row does."""
    marked_by: str | None
    visible: torch.Tensor | None
    """(rows, query, key), if the batch has a 3-D or 4-D attention mask."""
    targets: torch.Tensor | None
    """(rows, decoder width): the real positions of a decoder."""


def ids_shape(batch: Batch) -> tuple[int, int] | None:
    column = batch.columns.get("input_ids")
    return (column.shape[0], column.shape[1]) if column and column.integer and len(column.shape) == 2 else None


def label_offset(batch: Batch) -> int | None:
    """0 if the labels repeat the inputs, 1 if they are the inputs moved one to the left, else None."""
    ids = batch.array("input_ids")
    for key in ("shift_labels", "labels"):
        if key in batch.columns and batch.columns[key].integer and batch.columns[key].shape == ids.shape:
            for offset in (0, 1):
                labels = batch.array(key)[:, : ids.shape[1] - offset]
                trained = (labels != IGNORE) & real_tokens(batch)[:, offset:]
                # MLM leaves some of its target tokens unchanged, but rarely several in a row.
                if (trained[:, 1:] & trained[:, :-1]).any() and (labels == ids[:, offset:])[trained].mean() > 0.9:
                    return offset
    return 0 if "completion_mask" in batch.columns and "labels" not in batch.columns else None


def probe_batch(given: Any, batch: Batch, model: ModelFacts, width: int) -> ProbeBatch | None:
    """At most two rows of at most `width` tokens, on the host. None if the batch has no row with text in it."""
    real = real_tokens(batch)
    marked_by, document = documents(batch, real)
    media = np.isin(batch.array("input_ids"), list(model.placeholder_ids))
    text = real & ~media
    usable = np.flatnonzero(text.any(1))
    if not len(usable):
        return None
    width = min(width, real.shape[1])
    rows = [max(usable, key=lambda row: (document[row, -1] > 0, text[row].sum()))]
    if others := [row for row in usable if row != rows[0]]:
        rows.append(min(others, key=lambda row: real[row].sum()))
    picked = np.array(rows)[:, None]
    columns = np.stack([_columns(text[row], ~real[row], document[row], width, row == rows[-1]) for row in rows])
    kept_real = torch.from_numpy(real[picked, columns])
    kept_document = torch.from_numpy(document[picked, columns])
    first = kept_document.masked_fill(~kept_real, real.shape[1]).amin(1, keepdim=True)
    second = kept_real & (kept_document > first)

    answer = _decoder_columns(batch, rows, width) if model.encoder_decoder else None
    plain = dict(given) if isinstance(given, Mapping) else {}
    inputs: dict[str, Any] = {key: value for key, value in plain.items() if type(value) is bool}
    for key, value in batch.values.items():
        if "." in key or (key.startswith(MEDIA) and (media.any() or model.placeholder_ids)):
            continue
        value = value.cpu()
        if key in OFFSET_KEYS:
            starts = torch.cat([torch.ones_like(second[:, :1]), second[:, 1:] & ~second[:, :-1]], 1)
            offsets = torch.tensor([*starts.flatten().nonzero().flatten().tolist(), second.numel()])
            inputs[key] = offsets.to(value.dtype)
            # Flash attention reads the offsets only if it is given these too.
            if key.startswith("cu_seq_lens_") and plain.get(f"max_length_{key[-1]}") is not None:
                inputs[f"max_length_{key[-1]}"] = int(offsets.diff().max())
        elif answer is not None and (key == "labels" or key.startswith("decoder_")):
            inputs[key] = value[picked, answer] if value.ndim == 2 else value[rows]
        elif key.endswith("mask") and (square := square_mask(value, real.shape)) is not None:
            inputs[key] = torch.stack([square[r][..., c, :][..., c] for r, c in zip(rows, columns, strict=True)])
        elif value.shape[:2] == real.shape or value.shape == (1, real.shape[1]):
            inputs[key] = value.expand(len(real), *value.shape[1:])[picked, columns]
        elif key != "position_ids":
            inputs[key] = value[rows] if value.shape[:1] == real.shape[:1] else value
    if "position_ids" in inputs and inputs["position_ids"].ndim == 2:
        inputs["position_ids"] = _renumbered(inputs["position_ids"], kept_real, second, marked_by == "position_ids")
    targets = None
    if answer is not None:
        targets = inputs["labels"] != IGNORE if "labels" in inputs else torch.ones(answer.shape, dtype=torch.bool)
    visible = visible_pairs(inputs.get("attention_mask"), kept_real.shape)
    return ProbeBatch(inputs, kept_real, second, marked_by, visible, targets)


def _evenly_spaced(positions: np.ndarray, count: int) -> np.ndarray:
    """Evenly spaced, from the first to the last, so that prompt, answer and special tokens are all there."""
    return positions[np.linspace(0, len(positions) - 1, count).astype(int)]


def _columns(text: np.ndarray, padding: np.ndarray, document: np.ndarray, width: int, padded: bool) -> np.ndarray:
    pads = np.flatnonzero(padding)
    pads = _evenly_spaced(pads, width // 3) if padded and len(pads) else pads[:0]
    parts = [np.flatnonzero(text & (document == number)) for number in np.unique(document[text])[:2]]
    room = width - len(pads)
    counts = [room] if len(parts) == 1 else [room // 2, room - room // 2]
    return np.sort(np.concatenate([pads, *map(_evenly_spaced, parts, counts)]))


def _decoder_columns(batch: Batch, rows: list[Any], width: int) -> np.ndarray | None:
    """The count differs from `width`, so that the decoder's tensors can be distinguished from the encoder's."""
    key = next((key for key in ("labels", "decoder_input_ids") if key in batch.columns), None)
    if key is None or len(batch.columns[key].shape) != 2:
        return None
    count = 5 if width == 7 else 7
    return np.stack([_evenly_spaced(np.arange(max(1, (row != IGNORE).sum())), count) for row in batch.array(key)[rows]])


def _renumbered(positions: torch.Tensor, real: torch.Tensor, second: torch.Tensor, restart: bool) -> torch.Tensor:
    """The kept tokens were not adjacent, and a gap in the positions would look like a document boundary."""
    positions = positions.clone()
    for row, tokens, later in zip(positions, real, second, strict=True):
        for part in (tokens & ~later, later) if restart else (tokens,):
            if part.any():
                row[part] = row[part][0] + torch.arange(int(part.sum()), dtype=row.dtype)
    return positions
