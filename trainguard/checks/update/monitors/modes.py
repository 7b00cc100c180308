"""Observes whether dropout and batch norm are on in training, and off in evaluation."""

from functools import partial
from typing import Any

import torch
from torch import nn

from trainguard.checks.monitor import DONE, Monitor
from trainguard.checks.update.facts.loop import DropoutInEvaluation, EvaluatedInTrainMode, TrainedInEvalMode
from trainguard.compat import models
from trainguard.core.facts.batch import Batch
from trainguard.inspection.batch import copy_to
from trainguard.inspection.source import caller
from trainguard.isolation.dry_run import Unavailable
from trainguard.probes.model_dry_run import Subject
from trainguard.tracing.mode import Call, Listener, Trace

MIN_UPDATES, MIN_EVALUATED_BATCHES = 8, 2
"""This many in a row in the wrong mode are not an accident of a single step."""
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class ModeMonitor(Monitor):
    facts = (TrainedInEvalMode, EvaluatedInTrainMode, DropoutInEvaluation)

    def prepare(self) -> None:
        self._model = models.unwrapped(self.run.model)
        self._modules = {path: module for path, module in self._model.named_modules() if _depends_on_mode(module)}
        self._has_trained = self._in_train_mode = False
        self._updates = self._evaluated = 0
        if self.trainer is None and self._modules and self.live:
            self.reporter.checked(TrainedInEvalMode)
        elif self.trainer is None and self._modules:
            self.reporter.leave_to_run("only the run shows in which mode the loop trains", TrainedInEvalMode)
        elif self.trainer is not None and self.setup.model.library:
            self.reporter.not_applicable("Trainer switches between train and eval mode itself", TrainedInEvalMode)

    def batch(self, inputs: Any, batch: Batch) -> Any:
        if not self.setup.model.library:
            dry_run = self.run.dry_run
            try:
                location = dry_run.run(partial(_dropout_in_evaluation, copy_to(inputs)), *dry_run.cheapest(batch))
            except Unavailable as reason:
                self.skip(f"the model cannot be run in evaluation mode ({reason})", DropoutInEvaluation)
            else:
                self.emit(DropoutInEvaluation(location))
        return DONE

    def loss(self, loss: Any, batch: Batch) -> Any:
        if self.trainer is not None or not self._modules:
            return DONE
        self._evaluated = 0
        self._in_train_mode = self._model.training or self._first_in_training() is not None
        return None

    def before_update(self) -> Any:
        if self.trainer is not None or not self._modules:
            return DONE
        self._has_trained |= self._in_train_mode
        self._updates = 0 if self._in_train_mode else self._updates + 1
        if self._updates == MIN_UPDATES:
            self.emit(TrainedInEvalMode(MIN_UPDATES, self._has_trained, next(iter(self._modules))))
        return None

    def evaluation(self) -> Any:
        path = self._first_in_training() if self._model.training else None
        self._evaluated = 0 if path is None else self._evaluated + 1
        if path is not None and self._evaluated == MIN_EVALUATED_BATCHES:
            self.emit(EvaluatedInTrainMode(path, caller()))
            return DONE
        return None

    def _first_in_training(self) -> str | None:
        return next((path for path, module in self._modules.items() if module.training), None)


def _depends_on_mode(module: nn.Module) -> bool:
    if isinstance(module, _DROPOUTS):
        return module.p > 0
    rates = (value for name, value in vars(module).items() if "drop" in name and isinstance(value, float))
    return isinstance(module, _BATCH_NORMS) or any(rates)


class _DropoutTrace(Listener):
    location: str | None = None

    def after(self, call: Call) -> None:
        options = call.kwargs
        drops = call.name.startswith("dropout") and options.get("training") and options.get("p")
        if self.location is None and (drops or options.get("dropout_p")):
            self.location = caller() or call.name


def _dropout_in_evaluation(inputs: Any, subject: Subject) -> str | None:
    subject.model.eval()
    if any(module.training for module in subject.model.modules()):
        return None  # The model keeps a part in training mode on purpose.
    with torch.no_grad(), Trace(dropouts := _DropoutTrace()) as trace:
        subject.loss(inputs) if subject.trainer is None else subject.call(inputs)
    if trace.bug is not None:
        raise trace.bug
    return dropouts.location
