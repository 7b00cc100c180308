"""Observes how far the whole run moves the weights, or in preflight how far it could."""

from math import isfinite
from typing import Any

import torch
from torch.special import entr

from trainguard.checks.monitor import DONE, Monitor
from trainguard.checks.update.facts import Displacement, PlannedUpdates
from trainguard.checks.update.readers import gradients
from trainguard.checks.update.readers.weight_samples import WeightSamples
from trainguard.core.facts.batch import Batch
from trainguard.core.findings import Unknown

_COUNTED_BATCHES = 64


class WholeRunMonitor(Monitor):
    facts = (Displacement, PlannedUpdates)

    def prepare(self) -> None:
        self._samples: WeightSamples | None = None
        self._labels: list[torch.Tensor] = []
        self._supervised = False

    def preflight(self) -> None:
        given = self.setup.hyperparameters
        if given.adam and given.rate is not None and given.steps:
            self.emit(PlannedUpdates(given.steps, given.rate))
        self.reporter.leave_to_run("only the run shows what it learns", Displacement)

    def start(self) -> None:
        if self.trainer is not None and self.trainer.state.global_step:
            self.reporter.not_applicable("the run is resumed", Displacement)
            return
        if self.trainer is None:
            rules = self.reporter.rules.readers(Displacement)
            self.reporter.add(Unknown(rule, "it is judged once the loop's guard is gone") for rule in rules)
        self._samples = WeightSamples(gradients.trainable(self.run.model))
        self._initial = self._samples.values()
        self._pretrained = (
            bool(self.setup.model.classes) and (gradients.norm_spread(self.run.model) or 0) > gradients.TRAINED_SPREAD
        )

    def sample(self, batch: Batch) -> Any:
        self._supervised |= any(column.role == "labels" for column in batch.columns.values())
        labels = batch.columns.get("labels")
        is_plain = self.setup.model.stock and not self.setup.label_smoothing and (self.setup.model.classes or 0) > 1
        if labels is None or not is_plain or len(labels.shape) > 2 or batch.number > _COUNTED_BATCHES:
            return DONE
        if "labels" in batch.values:
            self._labels.append(batch.values["labels"].detach().clone())
        return None

    def _guess(self) -> float | None:
        """By the labels of the opening batches."""
        if not self._labels:
            return None
        if self._labels[0].is_floating_point():
            shares = torch.cat(self._labels).float().mean(0)
            return (entr(shares) + entr(1 - shares)).mean().item() if shares.ndim else None
        labels = torch.cat([each.flatten().cpu() for each in self._labels])
        counts = labels[labels >= 0].unique(return_counts=True)[1]
        return entr(counts / counts.sum()).sum().item()

    def end(self) -> None:
        if self._samples is None:
            return
        now = self._samples.values()
        history = [point for point in self.reporter.report._data.losses.points if isfinite(point[1])]
        if not self._supervised:
            self.reporter.not_applicable("the loss is not taken against labels", Displacement)
        elif not history:
            self.skip("the losses of the steps were not read", Displacement)
        elif not now or [len(each) for each in now] != [len(each) for each in self._initial]:
            self.skip("the weights are flattened, offloaded or replaced, so their change is not seen", Displacement)
        else:
            moves = [(new - old).square().mean().sqrt().item() for new, old in zip(now, self._initial, strict=True)]
            distance = max(moves)
            self.emit(
                Displacement(
                    history[-1][0], tuple(point[1] for point in history), distance, self._guess(), self._pretrained
                )
            )
