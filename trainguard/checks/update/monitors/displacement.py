"""Observes how far the whole run moves the weights, or in preflight how far it could move them."""

from typing import Any, ClassVar

import torch
from torch.special import entr

from trainguard.checks.monitor import DONE, Monitor
from trainguard.checks.update.facts.weights import Displacement, PlannedUpdates
from trainguard.checks.update.readers import gradients
from trainguard.checks.update.readers.weight_samples import WeightSnapshot
from trainguard.compat import models
from trainguard.compat.transformers_ import loading
from trainguard.core.facts.batch import Batch
from trainguard.core.findings import Unknown

_COUNTED_BATCHES = 64


class DisplacementMonitor(Monitor):
    facts = (Displacement, PlannedUpdates)
    live_only_facts: ClassVar = {Displacement: "it needs real training steps"}

    def prepare(self) -> None:
        self._initial: WeightSnapshot | None = None
        self._labels: list[torch.Tensor] = []
        self._supervised = False

    def preflight(self) -> None:
        given = self.setup.hyperparameters
        if given.adam and given.rate is not None and given.steps:
            self.emit(PlannedUpdates(given.steps, given.rate))

    def start(self) -> None:
        if self.trainer is not None and self.trainer.state.global_step:
            self.reporter.not_applicable("the run is resumed", Displacement)
            return
        if self.trainer is None:
            rules = self.reporter.rules.readers(Displacement)
            self.reporter.add(
                Unknown(rule, "it is checked only when the LoopGuard is deleted or the program ends") for rule in rules
            )
        self._initial = WeightSnapshot(gradients.trainable(self.run.model))
        self._pretrained = self._was_loaded() if self.setup.model.classes else False

    def sample(self, batch: Batch) -> Any:
        self._supervised |= any(column.role == "labels" for column in batch.columns.values())
        labels = batch.columns.get("labels")
        is_plain = self.setup.model.stock and not self.setup.label_smoothing and (self.setup.model.classes or 0) > 1
        if labels is None or not is_plain or len(labels.shape) > 2 or batch.number > _COUNTED_BATCHES:
            return DONE
        if "labels" in batch.values:
            self._labels.append(batch.values["labels"].detach().clone())
        return None

    def end(self) -> None:
        if self._initial is None:
            return
        if not self._supervised:
            self.reporter.not_applicable("the loss is not computed from labels", Displacement)
        elif distances := self._initial.distances():
            self.emit(Displacement(max(distances), self._baseline_loss(), self._pretrained))
        else:
            self.skip("the weights are flattened, offloaded or replaced, so their change cannot be read", Displacement)

    def _was_loaded(self) -> bool | None:
        model = models.unwrapped(self.run.model)
        return loading.read_loading(model) is not None if loading.knows_loaded(model) else None

    def _baseline_loss(self) -> float | None:
        """The entropy of the labels of the first batches."""
        if not self._labels:
            return None
        if self._labels[0].is_floating_point():
            shares = torch.cat(self._labels).float().mean(0)
            return (entr(shares) + entr(1 - shares)).mean().item() if shares.ndim else None
        labels = torch.cat([each.flatten().cpu() for each in self._labels])
        counts = labels[labels >= 0].unique(return_counts=True)[1]
        return entr(counts / counts.sum()).sum().item()
