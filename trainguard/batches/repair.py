"""Repairs labels that share memory with the inputs: clones the labels, and undoes masking in the inputs.

Masking is undone from the log of writes where that is enough. Otherwise the batch is collated again with masking
suppressed, and the result is accepted only if it matches the damaged batch everywhere else.
"""

from collections.abc import Callable, MutableMapping
from typing import Any, Literal

import torch
from torch import Tensor

from trainguard.compat.torch_.devices import address
from trainguard.core.facts.batch import IGNORE, Batch, is_labels_key
from trainguard.inspection.batch import INTEGERS, batch_facts
from trainguard.tracing.writes import WriteLog, overlap

Replay = Callable[[Callable[[Any, WriteLog], Any]], Any]
"""Collates again with masking suppressed, and returns the given function's result for the batch and the log."""
Outcome = tuple[Literal["intact", "repaired", "rewritten", "untraced"], str | None]


def suspect_pairs(batch: Batch) -> list[tuple[str, str]]:
    """The keys of labels and inputs that share memory, or else that look like copies taken after the masking."""
    aliased, damaged = [], []
    for labels_key, (shape, _, role, _, _) in batch.columns.items():
        if role != "labels" or type(labels := batch.values[labels_key]) is not Tensor:
            continue
        start, size, dense = labels.data_ptr(), labels.nbytes, labels.is_contiguous()
        for key, (other_shape, _, role, low, _) in batch.columns.items():
            if role == "labels" or type(other := batch.values[key]) is not Tensor:
                continue
            apart = dense and other.is_contiguous() and not -other.nbytes < other.data_ptr() - start < size
            if not apart and other.dtype is labels.dtype and _shared(labels, other):
                aliased.append((labels_key, key))
            elif role == "ids" and low == IGNORE and shape == other_shape:
                damaged.append((labels_key, key))
    return aliased or damaged


def repair(
    batch: MutableMapping[str, Any], labels_key: str, inputs_key: str, log: WriteLog | None, replay: Replay | None
) -> Outcome | None:
    """Change `batch` to what a correct collator would return. None if the inputs and labels never shared memory."""
    labels, inputs = batch[labels_key], batch[inputs_key]
    aliased = _shared(labels, inputs)
    if aliased:
        batch[labels_key] = labels.clone()
    if inputs.dtype not in INTEGERS or not bool((inputs == IGNORE).any()):
        return "intact", None
    if not aliased and not bool((labels[inputs == IGNORE] == IGNORE).all()):
        return None

    if log is not None and (outcome := _undo(inputs, log, others=len(batch) > 2)):
        return outcome
    if replay is not None and (outcome := _collate_again(batch, labels_key, inputs_key, replay)):
        return outcome
    if log is not None and (writes := [w for w in log.masking if _shared(w.target, inputs)]):
        return "untraced", writes[0].location
    if not aliased:
        return None
    if log is not None and log.exported is None and (not inputs.is_cpu or inputs.untyped_storage().resizable()):
        return "intact", None  # Nothing wrote it: -100 is the padding value, which is another rule's finding.
    return "untraced", log.exported if log else None


def _undo(inputs: Tensor, log: WriteLog, *, others: bool) -> Outcome | None:
    writes = [write for write in log.writes if _shared(write.target, inputs)]
    masking = [write for write in writes if write.masks]
    if not masking:
        return None
    if any(write.survives for write in writes if not write.masks):
        return "rewritten", masking[0].location
    if others and any(_shared(tensor, inputs) for tensor, _ in log.compared):
        return None  # Another column, such as the attention mask, may have been computed from the damaged ids.
    damaged = inputs.clone()
    for write in reversed(masking):
        write.undo()
    if bool((inputs == IGNORE).any()):
        inputs.copy_(damaged)
        return None
    return "repaired", masking[0].location


def _collate_again(batch: MutableMapping[str, Any], labels_key: str, inputs_key: str, replay: Replay) -> Outcome | None:
    if (summary := replay(_summary)) is None:
        return None
    clean, places, corrupts = summary
    if not places or (inputs := clean.get(inputs_key)) is None:
        return None
    damaged = batch[inputs_key]
    if inputs.shape != damaged.shape or not bool((((inputs == damaged) | (damaged == IGNORE)) & (inputs >= 0)).all()):
        return None
    if corrupts:
        return "rewritten", places[0]
    for key, value in batch.items():
        if key == inputs_key or is_labels_key(key) or key not in clean:
            continue
        # A mask that was computed from the wrong version of the ids is all ones.
        if not torch.equal(value, clean[key]) and bool(value.all()):
            batch[key] = clean[key]
        elif not torch.equal(value, clean[key]) and not bool(clean[key].all()):
            return "untraced", places[0]
    batch[inputs_key] = inputs
    return "repaired", places[0]


def _summary(clean: Any, log: WriteLog) -> tuple[dict[str, Tensor], list[str | None], bool]:
    """The batch's tensors, the lines that mask, and whether the inputs were also corrupted on purpose, as in MLM."""
    corrupts = False
    for write in log.writes:
        if not write.masks and any(_shared(write.target, other.target) for other in log.masking):
            masked = [other.changed for other in log.masking if other.changed.shape == write.changed.shape]
            corrupts |= bool((write.changed & ~torch.stack(masked).any(0) if masked else write.changed).any())
    return dict(batch_facts(clean).values), [write.location for write in log.masking] + log.list_writes, corrupts


def _shared(first: Tensor, second: Tensor) -> bool:
    if first.dtype in INTEGERS and second.dtype in INTEGERS:
        return overlap(first, second)
    return first.numel() > 0 and address(first) == address(second)
