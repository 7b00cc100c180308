"""Follows one gradient through the first steps of a custom loop: each should be in exactly one update.

It reads from the device only if the gradient's tensor still exists and may have been zeroed in place.
"""

from typing import Any

import torch

from trainguard.checks.monitor import DONE, Monitor
from trainguard.checks.update.facts.loop import BareBackward, GradientUse, NoUpdate
from trainguard.checks.update.readers import gradients
from trainguard.checks.update.readers.weight_samples import WeightSnapshot
from trainguard.compat import models, optimizers
from trainguard.compat.torch_.tensors import version
from trainguard.compat.transformers_.trainer import custom_step_code
from trainguard.core.facts.batch import Batch

FOLLOWED_UPDATES, FOLLOWED_BATCHES = 4, 256
# A loop that accumulates over more batches than this in one epoch is reported as never updating.
MAX_BATCHES_PER_UPDATE = 4096


class GradientUseMonitor(Monitor):
    facts = (GradientUse, NoUpdate, BareBackward)
    live_only = "it needs real training steps"

    def prepare(self) -> None:
        self._following = False
        self._updates = self._passes = self._epochs = self._repeats = self._lost = self._used = self._bare_passes = 0
        self._forwards = 0
        self._parameter: Any = None
        self._unused_passes = 0
        """How many passes have added to the parameter's gradient without being used in an update yet."""
        self._batches: set[int] = set()
        """The batches that have given it a gradient since the last update."""
        self._was_used = self._knows_rows = False
        self._number = self._version = 0
        self._had_values: torch.Tensor | None = None

    def start(self) -> None:
        run = self.run
        if self.trainer is not None and not custom_step_code(self.trainer):
            self.reporter.not_applicable("Trainer itself applies and clears the gradients", GradientUse)
        elif optimizers.updates_in_backward(run.accelerator, run.optimizer) or models.is_sharded(run.model):
            self.skip("the gradients are sharded, or used inside the backward pass", GradientUse)
        elif len(optimizers.prepared_optimizers(run.accelerator)) > 1:
            self.skip("there are several optimizers, and each may clear the gradients of another's loss", GradientUse)
        else:
            self._following, self._initial = True, WeightSnapshot(gradients.trainable(run.model)[-4:])

    def epoch(self) -> None:
        self._epochs += 1
        if not self._updates:
            self._batches.clear()

    def pause(self) -> Any:
        """One pass over the data may only collect gradients, as before pruning."""
        return self.end() if self._epochs == 2 else None

    def forward(self, batch: Batch) -> Any:
        self._forwards += self.run.model.training
        return None if self._following else DONE

    def bare_backward(self) -> None:
        self._bare_passes += 1

    def loss(self, loss: Any, batch: Batch) -> Any:
        if not self._following:
            return DONE
        # An input without rows derives from the previous batch, as in adversarial training.
        if batch.rows or not self._knows_rows:
            self._number, self._knows_rows = batch.number, bool(batch.rows)
        self._note_clearing()
        return None

    def after_backward(self) -> Any:
        if not self._following:
            return DONE
        self._passes += 1
        if self._parameter is None:
            reached = [p for _, p in reversed(gradients.trainable(self.run.model)) if p.grad is not None]
            # An optimizer that the guard does not know may use and clear its gradients first.
            held = {id(p) for group in optimizers.innermost(self.run.optimizer).param_groups for p in group["params"]}
            reached.sort(key=lambda p: id(p) not in held)
            self._parameter = next((p for p in reached if not p.grad.is_sparse), None)  # type: ignore[union-attr]
        if self._parameter is not None and (gradient := self._parameter.grad) is not None:
            self._unused_passes += 1
            self._batches.update([self._number] if self.run.model.training or not self._forwards else [])
            self._version, self._had_values = version(gradient), gradient.any()
        if self._passes == MAX_BATCHES_PER_UPDATE or (self._updates and self._passes >= FOLLOWED_BATCHES):
            self.end()
            self._following = False
        return None

    def before_update(self) -> Any:
        if not self._following:
            return DONE
        self._note_clearing()
        self._updates += 1
        self._repeats += self._was_used
        # A loop may replay the step's batches, so passes are counted without matching them to batches.
        self._lost += max(len(self._batches) - self._unused_passes, 0)
        self._used += min(self._unused_passes, len(self._batches))
        self._was_used, self._unused_passes, self._batches = self._was_used or bool(self._unused_passes), 0, set()
        if self._updates == 1 and self._bare_passes and self._bare_passes == self._passes:
            accelerator = self.run.accelerator
            self.emit(BareBackward(accelerator.gradient_accumulation_steps, gradients.has_scaler(accelerator)))
        if self._updates == FOLLOWED_UPDATES:
            self._following = False
            self.emit(GradientUse(self._updates, self._repeats, self._lost, self._used))
        return None

    def end(self) -> Any:
        """The weights are compared, as an optimizer may step between epochs, where the guard does not see it."""
        batches = self._passes or self._forwards
        distances = self._initial.distances() if self._following and batches and not self._updates else []
        if distances and not any(distances):
            self.emit(NoUpdate(batches, bool(self._passes), self.run.accelerator.gradient_accumulation_steps))
        return DONE

    def _note_clearing(self) -> None:
        """Notes whether the gradient has been cleared since the last call."""
        if self._parameter is None or not (self._unused_passes or self._was_used):
            return
        if (gradient := self._parameter.grad) is not None:
            if not self._was_used and version(gradient) == self._version:
                return
            if gradient.any():
                return
            if self._had_values is None or not self._had_values:
                self._was_used = False
                return
        self._unused_passes, self._was_used = 0, False
