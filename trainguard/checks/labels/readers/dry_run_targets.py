"""Measures the targets of a loss in a dry run, for passes that cannot be hooked."""

from typing import Any

import numpy as np
import torch

from trainguard.checks.labels.readers.loss_terms import LossTerms, Targets
from trainguard.compat.torch_.tensors import has_values
from trainguard.core.facts.batch import IGNORE, Batch
from trainguard.core.facts.setup import ModelFacts
from trainguard.inspection.batch import batch_facts, copy_to
from trainguard.isolation.dry_run import Unavailable, user_code
from trainguard.probes.fake_weights import MAX_REAL_ELEMENTS
from trainguard.probes.model_dry_run import Subject

# The stand-in logits of a dry run take rows x tokens x vocabulary floats, and have values only up to
# `MAX_REAL_ELEMENTS`.
_MAX_ROWS, _MAX_TOKENS = 4, 48


def measure_targets(
    facts: ModelFacts, inputs: Any, sources: Any, subject: Subject, *, hidden_states: bool = False
) -> list[Targets]:
    """The graph of the hidden states takes memory, so it is recorded only if the logits are not enough."""
    for parameter in subject.model.parameters():
        parameter.requires_grad = False
    terms = LossTerms(subject.model, facts, stand_in=True)
    if hidden_states:
        terms.record_hidden_states()
    with torch.enable_grad():
        loss = subject.loss(copy_to(inputs))
        terms.hooks.close()
        # A fused loss does not call the head, so only the real weights show what it does.
        leaves = terms.stand_ins or (terms.embeddings if subject.weights == "real" else [])
        if not (leaves or hidden_states) and subject.weights == "real":
            return measure_targets(facts, inputs, sources, subject, hidden_states=True)
        if not (leaves and isinstance(loss, torch.Tensor) and has_values(loss) and loss.requires_grad):
            raise Unavailable("the loss is not computed from the logits alone")
        terms.follow(loss)
        with user_code():
            torch.autograd.grad(loss.sum(), leaves, allow_unused=True)
    found = terms.read(*sources)
    return found if found or hidden_states else measure_targets(facts, inputs, sources, subject, hidden_states=True)


def cropped(batch: Batch, padding: np.ndarray, vocabulary: int) -> Batch:
    """A small window around the first trained padding, or else the first label. Only a text-only batch is cropped."""
    shape = batch.columns["input_ids"].shape
    if any(column.shape != shape for column in batch.columns.values()):
        return batch
    tokens = max(min(_MAX_TOKENS, shape[1], MAX_REAL_ELEMENTS // vocabulary), 1)
    rows = max(min(_MAX_ROWS, MAX_REAL_ELEMENTS // vocabulary // tokens), 1)
    row, start = 0, 0
    if padding.any():
        row, start = np.argwhere(padding)[0] - (0, tokens // 2)
    elif "labels" in batch.columns and (trained := batch.array("labels")[:_MAX_ROWS] != IGNORE).any():
        first, earliest = np.argwhere(trained.T)[0]
        row, start = 0 if earliest < rows else earliest, first - 2
    row, start = max(min(int(row), shape[0] - rows), 0), max(int(start), 0)
    values = {key: value[row : row + rows, start : start + tokens] for key, value in batch.values.items()}
    return batch_facts({key: value.contiguous() for key, value in values.items()}, batch.rows[row : row + rows])
