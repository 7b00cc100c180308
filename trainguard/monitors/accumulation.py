"""Observes whether the user's loss allows for gradient accumulation where Trainer expects it to."""

from collections.abc import Callable
from typing import Any

import torch

from trainguard.compat import models, optimizers
from trainguard.compat.torch_.tensors import quiet_fakes
from trainguard.compat.transformers_.trainer import Patches
from trainguard.facts.batch import IGNORE, Batch
from trainguard.facts.update import LossScaling
from trainguard.inspection.source import defined_at
from trainguard.monitors.base import Monitor
from trainguard.probes.sandbox import copy_to, device_of, has_weights, make_weights_fake, sandbox
from trainguard.tracing.loss_scaling import ScalingTrace, reads_accumulation_count


class AccumulationMonitor(Monitor):
    facts = (LossScaling,)

    def setup(self) -> None:
        self._trainer: Any = self.run.trainer
        self._patches = Patches()
        self._code = None if self.run.trainer is None else self._own_code()
        self._open = self._code is not None and self._accumulation() > 1

    def batch(self, inputs: Any, batch: Batch) -> None:
        if not self._open:
            return
        self._open = False
        if not optimizers.assumes_scaled_loss(self._trainer, counted="labels" in batch.columns):
            return
        if not optimizers.is_library_method(self._trainer, "training_step"):
            self.guard.skip("training_step is overridden, and may scale the loss itself", LossScaling)
        elif self.guard.live and self.guard.traceable:
            self._patches.wrap(self._trainer, "compute_loss", self._in_the_step)
        elif not self._on_the_side(inputs, batch):
            self.guard.skip("the loss cannot be computed on the side", LossScaling)

    def close(self) -> None:
        self._patches.undo()

    def _accumulation(self) -> int:
        return int(self._trainer.args.gradient_accumulation_steps)

    def _own_code(self) -> Any | None:
        trainer = self._trainer
        if not optimizers.is_library_method(trainer, "compute_loss"):
            return trainer.compute_loss
        if callable(trainer.compute_loss_func):
            return trainer.compute_loss_func
        return None if self.guard.judge.setup.model.stock else type(models.without_adapters(trainer.model)).forward

    def _in_the_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._patches.undo()
        trainer, count = self._trainer, kwargs.get("num_items_in_batch")
        steps = getattr(trainer, "current_gradient_accumulation_steps", trainer.args.gradient_accumulation_steps)
        if steps == 1 or not optimizers.assumes_scaled_loss(trainer, counted=count is not None):
            return original(*args, **kwargs)
        if not isinstance(count, torch.Tensor | None):
            self.guard.skip("num_items_in_batch is no tensor, so its use cannot be followed", LossScaling)
            return original(*args, **kwargs)
        with ScalingTrace(count, steps) as trace:
            loss = original(*args, **kwargs)
        self._report(trace, steps)
        return loss

    def _on_the_side(self, inputs: Any, batch: Batch) -> bool:
        rehearsal, steps = self.guard.rehearsal, self._accumulation()
        model, count = rehearsal.model, None
        if rehearsal.distributed or models.is_sharded(model):
            return False
        if "labels" in batch.columns:
            count = (torch.as_tensor(batch.values["labels"]) != IGNORE).sum().to(device_of(model)) * steps
        for fake in (True, False) if has_weights(model) else (True,):
            try:
                with sandbox(model, *rehearsal.owners), torch.no_grad(), quiet_fakes():
                    if fake:
                        make_weights_fake(model)
                    self._trainer.log = lambda *args, **kwargs: None
                    self._trainer.current_gradient_accumulation_steps = steps
                    copied = copy_to(inputs, device_of(model))
                    with ScalingTrace(count, steps) as trace:
                        self._trainer.compute_loss(model.train(), copied, num_items_in_batch=count)
            except Exception:
                continue  # The run's own pass reports whatever is wrong with the batch.
            self._report(trace, steps)
            return True
        return False

    def _report(self, trace: ScalingTrace, steps: int) -> None:
        with self.guard.contained("loss-scaled-by-accumulation"):
            compensates = trace.compensates or reads_accumulation_count(self._code)
            declaration = optimizers.scaling_declaration(self._trainer)
            self.guard.feed(LossScaling(steps, trace.averages, compensates, defined_at(self._code), declaration))
