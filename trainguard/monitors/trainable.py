"""Observes whether gradients can reach the parameters, and whether the optimizer holds them."""

from typing import Any

import torch

from trainguard.compat import models
from trainguard.compat.torch_ import gradient_flow
from trainguard.compat.torch_.tensors import has_values, quiet_fakes
from trainguard.facts.batch import Batch
from trainguard.facts.update import AllFrozen, LossCutOff, OptimizerGap
from trainguard.inspection import trainable as read
from trainguard.monitors.base import Monitor
from trainguard.probes.sandbox import copy_to, device_of, make_weights_fake, sandbox

# Loss code often returns a constant of zero, or next to it, for a batch that has no targets.
_STAND_IN = 1e-6
# Telling such a constant from a real loss reads from the device, so only the opening passes are followed.
_FOLLOWED_PASSES = 16


class Trainable(Monitor):
    facts = (AllFrozen, LossCutOff, OptimizerGap)

    def setup(self) -> None:
        self._model = models.unwrapped(self.run.model)
        self._parameters = list(self._model.parameters())
        self._flags: list[bool] | None = None
        self._due = True
        self._passes = _FOLLOWED_PASSES if self.guard.judge.wants(LossCutOff) else 0
        self._suspect: torch.Tensor | None = None

    def preflight(self) -> None:
        self._inspect()

    def epoch(self) -> None:
        self._due = True

    def batch(self, inputs: Any, batch: Batch) -> None:
        if self._passes and not self.guard.live:
            self._passes = 0
            self._follow_on_the_side(inputs)

    def forward(self, batch: Batch) -> None:
        # Not at the start: callbacks freeze and unfreeze layers as training, an epoch or a step begins.
        if self._due:
            self._due = False
            self._inspect()

    def loss(self, loss: Any) -> None:
        if self._passes and isinstance(loss, torch.Tensor):
            self._passes -= 1
            if self._may_train(loss):
                self._passes = 0
            elif loss.requires_grad:
                self._suspect = loss
            else:
                self._cut_off(loss)

    def after_backward(self) -> None:
        if (loss := self._suspect) is not None:
            self._suspect = None
            if any(parameter.grad is not None for parameter in self._parameters):
                self._passes = 0
            elif not _stands_in(loss):
                self._cut_off(loss)

    def _optimizers(self) -> list[Any]:
        run = self.run
        beside = vars(run.trainer).values() if run.trainer is not None else ()
        return read.optimizers_in([run.optimizer, gradient_flow.prepared_optimizers(run.accelerator), *beside])

    def _inspect(self) -> None:
        flags = [parameter.requires_grad for parameter in self._parameters]
        if flags == self._flags:
            return
        self._flags, optimizers = flags, self._optimizers()
        if frozen := read.all_frozen(self._model, optimizers):
            self._passes = 0
            self.guard.feed(frozen)
        elif self.run.optimizer is None:
            self.guard.skip("the optimizer is built when training starts", OptimizerGap)
        elif not optimizers or getattr(self.run.accelerator.state, "deepspeed_plugin", None) is not None:
            self.guard.skip("the optimizer does not show which parameters it updates", OptimizerGap)
        elif isinstance(gap := read.optimizer_gap(self._model, optimizers), str):
            self.guard.skip(gap, OptimizerGap)
        elif gap is not None:
            self.guard.feed(gap)

    def _may_train(self, loss: torch.Tensor) -> bool:
        return gradient_flow.may_reach_weights(loss, read.held_tensors(self._optimizers()))

    def _cut_off(self, loss: torch.Tensor) -> None:
        self._passes = 0
        trainable = sum(parameter.requires_grad for parameter in self._parameters)
        self.guard.feed(LossCutOff(trainable, loss.requires_grad, read.uses_checkpointing(self._model)))

    def _follow_on_the_side(self, inputs: Any) -> None:
        """Build the graph of the user's own loss or model on fake weights."""
        setup, rehearsal, trainer = self.guard.judge.setup, self.guard.rehearsal, self.run.trainer
        if setup.model.stock and not setup.custom_loss:
            return
        own_step = trainer is None or not trainer.training_step.__module__.startswith(("transformers.", "trl."))
        if own_step or rehearsal.distributed or models.is_sharded(self._model):
            self.guard.skip("only the run itself shows which gradients its training step makes", LossCutOff)
            return
        try:
            with sandbox(self._model, *rehearsal.owners), torch.enable_grad(), quiet_fakes():
                make_weights_fake(self._model)
                loss = rehearsal.loss(self._model.train(), copy_to(inputs, device_of(self._model)))
                filled = any(parameter.grad is not None for parameter in self._model.parameters())
                cut = not (filled or self._may_train(loss) or (loss.requires_grad and _stands_in(loss)))
        except Exception:
            self.guard.skip("the loss cannot be followed back to the parameters without weights", LossCutOff)
            return
        if cut:
            self._cut_off(loss)


def _stands_in(loss: torch.Tensor) -> bool:
    return has_values(loss) and not loss.detach().abs().sum().item() > _STAND_IN
