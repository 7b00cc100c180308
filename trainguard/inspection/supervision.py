"""Reads which tokens a batch trains, from its labels or from measured targets."""

from typing import Any

import numpy as np

from trainguard.checks.labels.facts import Alignment
from trainguard.core.facts.batch import IGNORE, Batch
from trainguard.core.facts.setup import ModelFacts
from trainguard.core.facts.supervision import Supervision

_SHOWN_TOKENS = 6


def read_inputs(batch: Batch) -> Supervision:
    ids, mask = batch.columns.get("input_ids"), batch.columns.get("attention_mask")
    if ids is None or len(ids.shape) != 2 or ids.high is None:
        return Supervision(batch, None, None)
    if mask is None or mask.shape != ids.shape:
        return Supervision(batch, batch.array("input_ids"), None)
    return Supervision(batch, batch.array("input_ids"), batch.mask("attention_mask"))


def from_labels(batch: Batch, model: ModelFacts, shift: int | None = None) -> Supervision:
    """For a loss that trains exactly the labels that are not -100."""
    supervision = read_inputs(batch)
    key = _labels_key(batch)
    if (column := batch.columns.get(key)) is None or column.high is None or len(column.shape) not in (1, 2):
        return supervision
    trained = batch.array(key) != IGNORE
    if trained.ndim == 1:
        supervision.kind, supervision.trained = "rows", trained[:, None]
    elif model.encoder_decoder and model.vocabulary:
        supervision.kind, supervision.trained = "seq2seq", trained
    elif supervision.ids is None or supervision.ids.shape != trained.shape:
        return supervision
    elif not (model.causal or shift):
        supervision.kind, supervision.trained = "tokens", trained
    else:
        # A label belongs to the token at its own position, unless the collator has already shifted it.
        ahead = key == "shift_labels" or shift == 0
        supervision.kind, supervision.trained = "causal", moved(trained, -1, False) if ahead else trained
        supervision.trained[:, 0] = False
    return supervision


def from_targets(batch: Batch, targets: np.ndarray) -> Supervision:
    """For next-token targets that were measured."""
    supervision = read_inputs(batch)
    supervision.kind, supervision.trained = "causal", moved(targets != IGNORE, -1, False)
    return supervision


def from_completion_mask(batch: Batch) -> Supervision | None:
    """For TRL's preference losses, which have no labels."""
    supervision, column = read_inputs(batch), batch.columns.get("completion_mask")
    if supervision.ids is None or column is None or column.shape != supervision.ids.shape or "labels" in batch.columns:
        return None
    supervision.kind, supervision.trained = "causal", batch.mask("completion_mask")
    return supervision


def trained_tokens(batch: Batch, key: str) -> np.ndarray | None:
    """Where a column of labels, or a mask such as `completion_mask`, marks a token as trained."""
    if (column := batch.columns.get(key)) is None:
        return None
    if key.endswith("mask"):
        return batch.mask(key)
    return batch.array(key) != IGNORE if column.integer else None


def assumed_targets(batch: Batch) -> np.ndarray | None:
    """The targets of a library's next-token loss."""
    ids = batch.columns.get("input_ids")
    for key, shift in (("shift_labels", 0), ("labels", 1)):
        if (column := batch.columns.get(key)) and ids and column.shape == ids.shape and len(ids.shape) == 2:
            return moved(batch.array(key), shift, IGNORE)
    return None


def has_target(batch: Batch) -> bool:
    """Also true if the batch has no integer labels to decide by."""
    key = _labels_key(batch)
    if (column := batch.columns.get(key)) is None or column.high is None:
        return True
    return bool((batch.array(key) != IGNORE).any())


def could_be_cut(batch: Batch) -> bool:
    """Whether it has what a sequence-parallel shard needs: positions, and labels shifted before the split."""
    columns = (batch.columns.get(key) for key in ("shift_labels", "position_ids"))
    return all(column is not None and column.high is not None and len(column.shape) == 2 for column in columns)


def shows_cut(batch: Batch) -> bool:
    """Whether a row begins in the middle of its text, or the target of its last token is on another rank."""
    if not could_be_cut(batch):
        return False
    return bool((batch.array("position_ids")[:, 0] > 0).any() or (batch.array("shift_labels")[:, -1] != IGNORE).any())


def was_cut_in_place(batch: Batch) -> bool:
    """Context parallelism shrinks the batch's tensors in place when the pass begins."""
    return "input_ids" in batch.values and batch.values["input_ids"].shape != batch.columns["input_ids"].shape


def text_columns(batch: Batch) -> dict[str, Any]:
    """Without the images and audio, which are large."""
    return {
        key: value
        for key, value in batch.values.items()
        if value.ndim < 2 or (value.ndim == 2 and (batch.columns[key].integer or "mask" in key))
    }


def labels_on_padding(batch: Batch, pad_id: int | None) -> np.ndarray:
    inputs, labels = read_inputs(batch), batch.columns.get("labels")
    if inputs.ids is None or labels is None or labels.shape != inputs.ids.shape or not labels.integer:
        return np.zeros((), bool)
    padding = inputs.ids == pad_id if inputs.real.all() else ~inputs.real
    return padding & (batch.array("labels") != IGNORE)


def align(ids: np.ndarray, targets: np.ndarray, rows: tuple[int, ...] = (), shift: int | None = None) -> Alignment:
    """`targets` holds, for each position of `ids`, the token that the model is trained to predict there."""
    trained = targets != IGNORE
    shares = []
    for ahead in range(3):
        comparable = trained & moved(np.ones_like(trained), ahead, False)
        shares.append(float((targets == moved(ids, ahead, IGNORE))[comparable].mean()) if comparable.any() else 0.0)
    row, start = np.argwhere(trained)[0] if trained.any() else (0, 0)
    shown = slice(start, start + _SHOWN_TOKENS)
    return Alignment(
        matches=(shares[0], shares[1], shares[2]),
        targets=int(trained.sum()),
        loss_shift=shift,
        example_inputs=tuple(ids[row, shown].tolist()),
        example_targets=tuple(targets[row, shown].tolist()),
        rows=rows,
    )


def token_labels(batch: Batch) -> np.ndarray | None:
    """The batch's labels, if it has one for each token."""
    ids, column = batch.columns.get("input_ids"), batch.columns.get(key := _labels_key(batch))
    return batch.array(key) if ids and column and column.shape == ids.shape and column.high is not None else None


def loss_shift(batch: Batch, targets: np.ndarray, left_out: Any = False) -> int | None:
    """By how many positions the loss shifts the labels, apart from those `left_out`. None if it has other targets."""
    key = _labels_key(batch)
    if (column := batch.columns.get(key)) is None or column.shape != targets.shape or column.high is None:
        return None
    for shift in (1, 0, 2):
        if np.array_equal(moved(np.where(left_out, IGNORE, batch.array(key)), shift, IGNORE), targets):
            return shift
    return None


def _labels_key(batch: Batch) -> str:
    return "shift_labels" if "shift_labels" in batch.columns else "labels"


def moved(values: np.ndarray, by: int, fill: Any) -> np.ndarray:
    """Each position takes the value `by` positions to its right."""
    result = np.full_like(values, fill)
    width = values.shape[1] - abs(by)
    if width > 0:
        result[:, max(-by, 0) :][:, :width] = values[:, max(by, 0) :][:, :width]
    return result
