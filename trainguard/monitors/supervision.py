"""Observes what the model is taught."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from trainguard.compat.models import is_sharded
from trainguard.compat.torch_.tensors import has_values
from trainguard.facts.batch import IGNORE, Batch
from trainguard.facts.labels import Alignment, AllDataSeen, Supervision
from trainguard.inspection import supervision as read
from trainguard.inspection.batch import batch_facts
from trainguard.monitors.base import Monitor
from trainguard.monitors.samples import SampleCollector
from trainguard.probes.sandbox import copy_to, device_of, has_weights, side_pass

# Faults in labels come from code, so they show in most batches. After the opening a sample is enough.
OPENING_BATCHES = 64
SAMPLED_EVERY = 16
# Measuring a loss reads from the device, so a loss that makes its own targets is followed for a few batches only.
MEASURED_BATCHES = 4
# The stand-in logits of a side pass take rows x tokens x vocabulary floats.
_SIDE_ROWS, _SIDE_TOKENS = 4, 48
_FEW_TARGETS = 8
_MATCHED = 0.9


class SupervisionMonitor(Monitor):
    facts = (Supervision, Alignment)

    def setup(self) -> None:
        setup = self.guard.judge.setup
        self._model = setup.model
        self._follows_labels = setup.model.stock and not setup.custom_loss
        self._loss_shift: int | None = None
        self._measures = MEASURED_BATCHES if setup.model.causal or not setup.model.stock else 0
        self._seen = self._judged = 0
        self._waiting: dict[int, tuple[Batch, int]] = {}
        self._tap: tuple[read.TargetTap, Batch, int] | None = None
        self._curator = SampleCollector(self.guard.ledger.report, setup, live=self.guard.live)

    def batch(self, inputs: Any, batch: Batch) -> None:
        self._seen += 1
        if self.guard.live and self._seen > OPENING_BATCHES and self._seen % SAMPLED_EVERY:
            return
        ids = batch.columns.get("input_ids")
        if self._measures and ids is not None and len(ids.shape) == 2 and ids.high is not None:
            self._measures -= 1
            if self.guard.judge.setup.fused_loss:
                self._learn(batch, read.assumed_targets(batch))
            elif self.guard.traceable:
                self._waiting[id(batch)] = batch, self._seen
                return
            elif small := self._measure_on_the_side(batch):
                self._learn(*small)
        self._teach(batch, None, self._seen)

    def forward(self, batch: Batch) -> None:
        if id(batch) in self._waiting:
            tap = read.TargetTap(self.guard.rehearsal.model, self._model, batch.columns["input_ids"].shape)
            self._tap = tap, *self._waiting.pop(id(batch))

    def after_backward(self) -> None:
        if self._tap is not None:
            (tap, batch, number), self._tap = self._tap, None
            tap.remove()
            self._learn(batch, targets := tap.targets())
            self._teach(batch, targets, number)

    def data_end(self) -> None:
        if self._judged == self._seen:
            self.guard.feed(AllDataSeen())

    def close(self) -> None:
        unjudged = list(self._waiting.values())
        self._waiting.clear()
        if self._tap is not None:
            self._tap[0].remove()
            unjudged.insert(0, self._tap[1:])
            self._tap = None
        for batch, number in unjudged:  # A run that stops in its first pass still shows its rows.
            self._curator.take(self._lesson(batch, None), number, [])

    def _learn(self, batch: Batch, targets: np.ndarray | None) -> None:
        if targets is None:
            self._measures = 0
            if self._model.causal:
                self.guard.skip("the targets of the loss could not be measured at the logits", Alignment)
            return
        alignment = read.align(batch, targets)
        self.guard.feed(alignment)
        if alignment.loss_shift is not None:
            self._follows_labels = True
            if alignment.targets >= _FEW_TARGETS:
                self._measures = 0
                self._settle(alignment)
        elif self.guard.judge.setup.custom_loss or not self._model.stock:
            self._follows_labels = False

    def _settle(self, alignment: Alignment) -> None:
        same, following, after_next = alignment.matches
        self._loss_shift = alignment.loss_shift
        if max(following, after_next) > _MATCHED:
            self._model = replace(self._model, causal=True)
        elif same <= _MATCHED and alignment.loss_shift == 0:
            self._model = replace(self._model, causal=False)  # Some models that can generate are trained by MLM.
        # Labels that are shifted once too often or too seldom still mark the tokens that were meant.
        if self._model.causal and following < max(same, after_next):
            self._loss_shift = 0 if after_next > same else 1

    def _teach(self, batch: Batch, targets: np.ndarray | None, number: int) -> None:
        self._judged += 1
        findings = self.guard.ledger.report.findings
        supervision, known = self._lesson(batch, targets), len(findings)
        self.guard.feed(supervision)
        self._curator.take(supervision, number, findings[known:])

    def _lesson(self, batch: Batch, targets: np.ndarray | None) -> Supervision:
        if self._follows_labels:
            return read.from_labels(batch, self._model, self._loss_shift)
        if targets is not None and self._model.causal and read.align(batch, targets).matches[1] > _MATCHED:
            return read.from_targets(batch, targets)
        return read.read_inputs(batch)

    def _measure_on_the_side(self, batch: Batch) -> tuple[Batch, np.ndarray | None] | None:
        rehearsal = self.guard.rehearsal
        small = _cropped(batch)
        targets = None
        may_gather = rehearsal.distributed and self.guard.judge.setup.custom_loss
        if rehearsal.sees_loss and not may_gather and not is_sharded(rehearsal.model):
            for fake in (True, False) if has_weights(rehearsal.model) else (True,):
                if (targets := self._side_targets(rehearsal.model, small, fake=fake)) is not None:
                    break
        return small, targets

    def _side_targets(self, model: nn.Module, batch: Batch, *, fake: bool) -> np.ndarray | None:
        rehearsal = self.guard.rehearsal
        try:
            with side_pass(model, *rehearsal.owners, fake=fake):
                tap = read.TargetTap(model, self._model, batch.columns["input_ids"].shape, stand_in=True)
                loss = rehearsal.loss(model, copy_to(batch.values, device_of(model)))
                if not tap.logits or not has_values(loss):
                    return None
                torch.autograd.grad(loss.sum(), tap.logits, allow_unused=True)
        except Exception:
            return None  # The run's own pass reports whatever is wrong with the batch.
        return tap.targets()


def _cropped(batch: Batch) -> Batch:
    """A few rows around their first target, for a batch that is text and nothing else."""
    shape = batch.columns["input_ids"].shape
    if any(column.shape != shape for column in batch.columns.values()):
        return batch
    start = 0
    if "labels" in batch.columns and (trained := batch.array("labels")[:_SIDE_ROWS] != IGNORE).any():
        start = max(int(trained.any(axis=0).argmax()) - 2, 0)
    values = {key: value[:_SIDE_ROWS, start : start + _SIDE_TOKENS] for key, value in batch.values.items()}
    return batch_facts({key: value.contiguous() for key, value in values.items()}, rows=batch.rows[:_SIDE_ROWS])
