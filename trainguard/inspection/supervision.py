"""Reads what a batch teaches, from its labels or from the gradient that the loss sends to the logits."""

from typing import Any

import numpy as np
import torch
from torch import nn

from trainguard.compat import models
from trainguard.compat.torch_.tensors import has_values
from trainguard.facts.batch import IGNORE, Batch
from trainguard.facts.labels import Alignment, Supervision
from trainguard.facts.setup import ModelFacts

_SHOWN_TOKENS = 6


def read_inputs(batch: Batch) -> Supervision:
    ids, mask = batch.columns.get("input_ids"), batch.columns.get("attention_mask")
    if ids is None or len(ids.shape) != 2 or ids.high is None:
        return Supervision(batch, None, None)
    if mask is None or mask.shape != ids.shape:
        return Supervision(batch, batch.array("input_ids"), None)
    values = batch.values["attention_mask"].detach().cpu()
    # An additive mask is zero where tokens are visible.
    visible = values >= 0 if values.is_floating_point() and bool(values.min() < 0) else values != 0
    return Supervision(batch, batch.array("input_ids"), visible.numpy())


def from_labels(batch: Batch, model: ModelFacts, loss_shift: int | None = None) -> Supervision:
    """For a loss that trains exactly the labels that are not -100."""
    supervision = read_inputs(batch)
    key = "shift_labels" if "shift_labels" in batch.columns else "labels"
    if (column := batch.columns.get(key)) is None or column.high is None or len(column.shape) not in (1, 2):
        return supervision
    trained = batch.array(key) != IGNORE
    if trained.ndim == 1:
        supervision.kind, supervision.trained = "rows", trained[:, None]
    elif model.encoder_decoder and model.vocabulary:
        supervision.kind, supervision.trained = "seq2seq", trained
    elif supervision.ids is None or supervision.ids.shape != trained.shape:
        return supervision
    elif not (model.causal or loss_shift):
        supervision.kind, supervision.trained = "tokens", trained
    else:
        # A label belongs to the token at its own position, unless the collator has already shifted it.
        ahead = key == "shift_labels" or loss_shift == 0
        supervision.kind, supervision.trained = "causal", _moved(trained, -1, False) if ahead else trained
        supervision.trained[:, 0] = False
    return supervision


def from_targets(batch: Batch, targets: np.ndarray) -> Supervision:
    """For next-token targets that were measured."""
    supervision = read_inputs(batch)
    supervision.kind, supervision.trained = "causal", _moved(targets != IGNORE, -1, False)
    return supervision


def assumed_targets(batch: Batch) -> np.ndarray | None:
    """The targets of a library's next-token loss."""
    ids = batch.columns.get("input_ids")
    for key, shift in (("shift_labels", 0), ("labels", 1)):
        if (column := batch.columns.get(key)) and ids and column.shape == ids.shape and len(ids.shape) == 2:
            return _moved(batch.array(key), shift, IGNORE)
    return None


def align(batch: Batch, targets: np.ndarray) -> Alignment:
    """`targets` holds, for each position of `input_ids`, the token that the output there is pushed towards."""
    ids, trained = batch.array("input_ids"), targets != IGNORE
    shares = []
    for ahead in range(3):
        comparable = trained & _moved(np.ones_like(trained), ahead, False)
        shares.append(float((targets == _moved(ids, ahead, IGNORE))[comparable].mean()) if comparable.any() else 0.0)
    row, start = np.argwhere(trained)[0] if trained.any() else (0, 0)
    shown = slice(start, start + _SHOWN_TOKENS)
    return Alignment(
        matches=(shares[0], shares[1], shares[2]),
        targets=int(trained.sum()),
        loss_shift=_loss_shift(batch, targets),
        inputs=tuple(ids[row, shown].tolist()),
        wanted=tuple(targets[row, shown].tolist()),
        rows=batch.rows,
    )


def _loss_shift(batch: Batch, targets: np.ndarray) -> int | None:
    key = "shift_labels" if "shift_labels" in batch.columns else "labels"
    if (column := batch.columns.get(key)) is None or column.shape != targets.shape or column.high is None:
        return None
    for shift in (1, 0, 2):
        labels = _moved(batch.array(key), shift, IGNORE)
        trained = labels != IGNORE
        # Under label smoothing, a target that the model is already sure of is pushed down and not up.
        if np.array_equal(trained, targets != IGNORE) and 2 * (labels == targets)[trained].sum() >= trained.sum():
            return shift
    return None


def _moved(values: np.ndarray, by: int, fill: Any) -> np.ndarray:
    """Each position takes the value `by` positions to its right."""
    moved = np.full_like(values, fill)
    width = values.shape[1] - abs(by)
    if width > 0:
        moved[:, max(-by, 0) :][:, :width] = values[:, max(by, 0) :][:, :width]
    return moved


class TargetTap:
    """Learns each position's target from the gradient at the logits, whatever the loss is made of.

    The gradient of a cross-entropy is the softmax less the target, so its minimum lies at the target, and it is zero
    throughout where the position is left out. Without weights, uniform logits stand in for the model's.
    """

    def __init__(self, model: nn.Module, facts: ModelFacts, shape: tuple[int, ...], *, stand_in: bool = False) -> None:
        self._shape, self._virtual, self._stand_in = shape, facts.virtual_tokens, stand_in
        self._widths = {facts.vocabulary} if facts.vocabulary else {table.rows for table in facts.other_tables}
        self._found: list[torch.Tensor] = []
        self.logits: list[torch.Tensor] = []
        """The stand-ins."""
        named = getattr(models.without_adapters(model), "get_output_embeddings", lambda: None)()
        heads = [m for m in model.modules() if isinstance(m, nn.Linear) and m.out_features in self._widths]
        self._handles = [head.register_forward_hook(self._tap) for head in ([named] if named else heads[-1:])]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def targets(self) -> np.ndarray | None:
        """None unless exactly one set of logits was trained: several heads may each look their own way ahead."""
        if len(self._found) != 1:
            return None
        found = self._found[0].cpu().numpy()[:, self._virtual :]
        return np.pad(found, ((0, 0), (0, self._shape[1] - found.shape[1])), constant_values=IGNORE)

    def _tap(self, module: nn.Module, args: Any, logits: Any) -> Any:
        if not isinstance(logits, torch.Tensor) or models.is_dtensor(logits) or logits.ndim != 3:
            return None
        rows, length, _ = logits.shape
        if rows != self._shape[0] or self._shape[1] + self._virtual - length not in (0, 1):
            return None
        if self._stand_in:
            torch.set_grad_enabled(True)  # The rehearsal's own no_grad puts it back.
            logits = torch.zeros(logits.shape, device=logits.device, requires_grad=True)
            self.logits.append(logits)
        if logits.requires_grad and has_values(logits):
            logits.register_hook(self._read)
        return logits.clone() if self._stand_in else None

    def _read(self, gradient: torch.Tensor) -> None:
        lowest, target = gradient.min(dim=-1)
        self._found.append(target.masked_fill((lowest == 0) & (gradient.amax(dim=-1) == 0), IGNORE))
