"""Follows one gradient through the opening steps of the user's own loop: each should be in exactly one update.

It reads from the device only where the gradient's tensor is there and may have been cleared in place.
"""

from typing import Any

import torch

from trainguard.checks.monitor import DONE, Monitor
from trainguard.checks.update.facts import BareBackward, GradientUse, NoUpdate
from trainguard.checks.update.readers import gradients
from trainguard.checks.update.readers.weight_samples import WeightSamples
from trainguard.compat import models, optimizers
from trainguard.compat.torch_.tensors import version
from trainguard.compat.transformers_.trainer import custom_step_code
from trainguard.core.facts.batch import Batch

FOLLOWED_UPDATES, FOLLOWED_BATCHES = 4, 256
# A loop that accumulates by hand over more batches than this, in one epoch, is told that no update comes.
LONGEST_WAIT = 4096


class GradientUseMonitor(Monitor):
    facts = (GradientUse, NoUpdate, BareBackward)
    live_only = "it needs a running optimizer"

    def prepare(self) -> None:
        self._on = False
        self._updates = self._passes = self._epochs = self._repeats = self._lost = self._used = self._bare = 0
        self._forwards = 0
        self._parameter: Any = None
        self._waiting = 0
        """The passes whose gradient is in the parameter, and in no update yet."""
        self._batches: set[int] = set()
        """Those that have given it a gradient since the last update."""
        self._was_used = self._knows_rows = False
        self._number = self._version = 0
        self._had_values: torch.Tensor | None = None

    def start(self) -> None:
        run = self.run
        if self.trainer is not None and not custom_step_code(self.trainer):
            self.reporter.not_applicable("Trainer's own step uses and clears the gradients", GradientUse)
        elif optimizers.updates_in_backward(run.accelerator, run.optimizer) or models.is_sharded(run.model):
            self.skip("the gradients are sharded, or used inside the backward pass", GradientUse)
        elif len(optimizers.prepared_optimizers(run.accelerator)) > 1:
            self.skip("several optimizers may each clear what the other's loss leaves", GradientUse)
        else:
            self._on, self._samples = True, WeightSamples(gradients.trainable(run.model)[-4:])
            self._initial = self._samples.values()

    def epoch(self) -> None:
        self._epochs += 1
        if not self._updates:
            self._batches.clear()

    def pause(self) -> Any:
        """One pass over the data may be for the gradients alone, as before pruning."""
        return self.end() if self._epochs == 2 else None

    def forward(self, batch: Batch) -> Any:
        self._forwards += self.run.model.training
        return None if self._on else DONE

    def bare_backward(self) -> None:
        self._bare += 1

    def loss(self, loss: Any, batch: Batch) -> Any:
        if not self._on:
            return DONE
        if batch.rows or not self._knows_rows:  # Else the loop has made it of the last batch, as an attack does.
            self._number, self._knows_rows = batch.number, bool(batch.rows)
        self._look()
        return None

    def after_backward(self) -> Any:
        if not self._on:
            return DONE
        self._passes += 1
        if self._parameter is None:
            reached = [p for _, p in reversed(gradients.trainable(self.run.model)) if p.grad is not None]
            # An optimizer that the guard is not told of may use and clear its own gradients first.
            held = {id(p) for group in optimizers.innermost(self.run.optimizer).param_groups for p in group["params"]}
            reached.sort(key=lambda p: id(p) not in held)
            self._parameter = next((p for p in reached if not p.grad.is_sparse), None)  # type: ignore[union-attr]
        if self._parameter is not None and (gradient := self._parameter.grad) is not None:
            self._waiting += 1
            self._batches.update([self._number] if self.run.model.training or not self._forwards else [])
            self._version, self._had_values = version(gradient), gradient.any()
        if self._passes == LONGEST_WAIT or (self._updates and self._passes >= FOLLOWED_BATCHES):
            self.end()
            self._on = False
        return None

    def before_update(self) -> Any:
        if not self._on:
            return DONE
        self._look()
        self._updates += 1
        self._repeats += self._was_used
        # A loop may replay the step's batches, so passes are counted, and not which batch each was of.
        self._lost += max(len(self._batches) - self._waiting, 0)
        self._used += min(self._waiting, len(self._batches))
        self._was_used, self._waiting, self._batches = self._was_used or bool(self._waiting), 0, set()
        if self._updates == 1 and self._bare and self._bare == self._passes:
            accelerator = self.run.accelerator
            scaled = accelerator.scaler is not None and accelerator.scaler.is_enabled()
            self.emit(BareBackward(accelerator.gradient_accumulation_steps, scaled))
        if self._updates == FOLLOWED_UPDATES:
            self._on = False
            self.emit(GradientUse(self._updates, self._repeats, self._lost, self._used))
        return None

    def end(self) -> Any:
        """An optimizer may step out of the guard's sight, between epochs."""
        if self._on and (self._passes or self._forwards) and not self._updates:
            pairs = zip(self._samples.values(), self._initial, strict=True)
            if self._initial and all(torch.equal(now, then) for now, then in pairs):
                self.emit(
                    NoUpdate(
                        self._passes or self._forwards,
                        bool(self._passes),
                        self.run.accelerator.gradient_accumulation_steps,
                    )
                )
        return DONE

    def _look(self) -> None:
        """Whether the gradient has been cleared since the last look."""
        if self._parameter is None or not (self._waiting or self._was_used):
            return
        if (gradient := self._parameter.grad) is not None:
            if not self._was_used and version(gradient) == self._version:
                return
            if gradient.any():
                return
            if self._had_values is None or not self._had_values:
                self._was_used = False
                return
        self._waiting, self._was_used = 0, False
