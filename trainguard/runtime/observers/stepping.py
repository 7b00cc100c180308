"""Observes each optimizer step: its loss, its gradient norm, and what becomes of the weights."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import isfinite, isnan
from typing import Any

import torch

from trainguard.compat import optimizers
from trainguard.compat.models import is_sharded
from trainguard.compat.trainer import Patches
from trainguard.facts.batch import IGNORE, Batch
from trainguard.facts.steps import (
    GradientReach,
    Movements,
    NonfiniteStep,
    OpeningLoss,
    Origin,
    RoundedMovements,
    SkippedSteps,
    StepLoss,
)
from trainguard.observe import gradients
from trainguard.probes.nonfinite import forward_origin
from trainguard.runtime.history import History
from trainguard.runtime.observers.base import Observer
from trainguard.runtime.weight_watch import WeightWatch, can_watch

OPENING_STEPS = 2
_OF_WEIGHTS = (GradientReach, Movements, RoundedMovements)


class Stepping(Observer):
    """Makes the one read from the device that a step is allowed."""

    facts = (StepLoss, NonfiniteStep, SkippedSteps, OpeningLoss, *_OF_WEIGHTS)

    def setup(self) -> None:
        self.history = History()
        self._patches = Patches()
        self._parameters: gradients.Named = []
        self._weights: WeightWatch | None = None
        self._opening: list[float] | None = None
        self._batch = Batch({}, {})
        self._sees_gradients = self._scaled = self._overflowed = self._stopped = False
        self._skipped = 0
        self._rows: tuple[int, ...] = ()
        self._new_step()

    def _new_step(self) -> None:
        self._batches: list[Batch] = []
        self._losses: list[torch.Tensor] = []
        self._returned_norm: Any = None
        self._reading: tuple[list[float], float | None] | None = None
        self._before_clipping: list[str] | None = None

    def preflight(self) -> None:
        self.guard.skip("it needs a running optimizer", *self.facts)

    def start(self) -> None:
        guard, run = self.guard, self.run
        self._parameters = gradients.trainable(run.model)
        scaler = getattr(run.accelerator, "scaler", None)
        self._scaled = scaler is not None and scaler.is_enabled()
        self._sees_gradients = not optimizers.updates_in_backward(run.accelerator, run.optimizer)
        if self._sees_gradients:
            self._patches.wrap(run.accelerator, "clip_grad_norm_", self._clip)
            self._patches.wrap(run.trainer, optimizers.MIXED_MESH_NORM, self._clip)
        else:
            guard.skip("the weights are updated inside the backward pass", NonfiniteStep, *_OF_WEIGHTS)
        if self._sees_gradients and guard.judge.readers(*_OF_WEIGHTS):
            if can_watch(run.model):
                self._weights = WeightWatch(guard, run.optimizer, self._parameters)
            else:
                guard.skip("the parameters are flattened and sharded", *_OF_WEIGHTS)
        self._expect_opening()

    def forward(self, batch: Batch) -> None:
        self._batch = batch
        if self._weights is not None:
            self._weights.forward()

    def loss(self, loss: Any) -> None:
        if self._weights is not None:
            self._weights.unhook()
        value = optimizers.local(loss)
        self._losses.append(value.sum() if value.ndim else value)
        self._batches.append(self._batch)
        self._returned_norm = self._reading = self._before_clipping = None

    def before_update(self) -> None:
        if not self._losses:
            return
        losses, norm = self._reading or self._read(self._norm())
        # Trainer has divided each loss for accumulation by now; a plain loop leaves that to `backward`.
        loss = sum(losses) / (len(losses) if self.run.trainer is None else 1)
        step, finite_norm = self.guard.step or 0, norm is None or isfinite(norm)
        self._rows = tuple(row for batch in self._batches for row in batch.rows)
        self._overflowed = not finite_norm
        self.history.add((step, loss, norm))
        if isfinite(loss) and finite_norm:
            self.guard.feed(StepLoss(step, loss, self._rows))
        elif self._sees_gradients and not (self._stopped or (self._scaled and not finite_norm)):
            self._explain(losses, loss, norm)
        if self._opening is not None:
            self._open(self._opening, step, loss)
        if self._weights is not None and finite_norm:
            self._weights.before_update(norm)
        self._new_step()

    def after_update(self) -> None:
        if self._scaled:
            # A fused optimizer skips inside its kernel, where accelerate does not see it.
            skipped = self._overflowed or getattr(self.run.optimizer, "step_was_skipped", False)
            self._skipped = self._skipped + 1 if skipped else 0
            if skipped:
                self.guard.feed(SkippedSteps(self._skipped, self._rows))
        if self._weights is not None:
            self._weights.after_update()
            if self._weights.done:
                self._weights = None

    def end(self) -> None:
        if self._weights is not None:
            self._weights.end()

    def close(self) -> None:
        self._patches.undo()
        if self._weights is not None:
            self._weights.unhook()

    def _clip(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        norm = optimizers.clip_with_a_look(partial(original, *args, **kwargs), self._look)
        if self._reading is None and isinstance(norm, torch.Tensor) and self.run.trainer is not None:
            self._returned_norm = norm
        return norm

    def _look(self, parameters: Any, norm: Any) -> None:
        if self._losses and self._reading is None and type(norm) is torch.Tensor and self._covers(parameters):
            with self.guard.contained("nonfinite-update"):
                _, value = self._reading = self._read(norm)
                if value is not None and not (isfinite(value) or self._scaled or self._stopped):
                    self._before_clipping = gradients.nonfinite_gradients(self._parameters)

    def _covers(self, clipped: Any) -> bool:
        """A loop may clip only a part of the model."""
        if not isinstance(clipped, list):
            return False
        everything = self._parameters
        return len(clipped) >= len(everything) or len(clipped) >= sum(p.grad is not None for _, p in everything)

    def _norm(self) -> torch.Tensor | None:
        if self._returned_norm is not None:
            return gradients.shared_norm(self._returned_norm, self._parameters)
        return gradients.local_norm(self._parameters) if self._sees_gradients else None

    def _read(self, norm: torch.Tensor | None) -> tuple[list[float], float | None]:
        scalars = self._losses if norm is None else [*self._losses, norm]
        samples = None if self._weights is None else self._weights.unread
        values = gradients.read_together(scalars, samples)
        if self._weights is not None and samples is not None:
            self._weights.receive(values[len(scalars) :])
        return values[: len(self._losses)], None if norm is None else values[len(self._losses)]

    def _explain(self, losses: list[float], loss: float, norm: float | None) -> None:
        pairs = zip(self._batches, losses, strict=True)
        suspects = [batch for batch, value in pairs if not isfinite(value) and self._has_target(batch)]
        affected: list[str] = []
        poisoned = False
        if norm is not None and not isfinite(norm):
            affected = gradients.nonfinite_gradients(self._parameters)
            poisoned = bool(affected) or (isnan(norm) and is_sharded(self.run.model))
        # A norm that overflows although each gradient is finite is of interest; gradients that were repaired are not.
        elif not suspects:
            return
        if not poisoned and self._before_clipping:
            return
        rows = tuple(row for batch in suspects or self._batches for row in batch.rows)
        fact = NonfiniteStep(loss, norm, poisoned, rows)
        if poisoned:
            self._stopped = True  # If the run is allowed to go on, every later step fails for the same cause.
            with self.guard.contained("nonfinite-update"):
                fact = replace(fact, origin=self._origin(suspects, affected))
        self.guard.feed(fact)

    def _origin(self, suspects: list[Batch], affected: list[str]) -> Origin | None:
        rehearsal = self.guard.rehearsal
        # The loss may gather from ranks that are not looking.
        run = (lambda model, inputs: model(**inputs)) if rehearsal.distributed else rehearsal.loss
        if suspects and (origin := forward_origin(rehearsal.model, suspects[0], run, *rehearsal.owners)):
            return origin
        if self._before_clipping is not None:
            affected = self._before_clipping
        elif len(affected) == sum(p.grad is not None for _, p in self._parameters):
            return None  # Clipping may have spread it.
        # The backward pass reaches the last parameters first.
        return Origin("gradient", affected[-1]) if affected else None

    def _has_target(self, batch: Batch) -> bool:
        labels = batch.values.get("labels")
        if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
            return True
        shifted = self.guard.judge.setup.model.causal and labels.ndim == 2
        return bool(((labels[:, 1:] if shifted else labels) != IGNORE).any())

    def _expect_opening(self) -> None:
        setup = self.guard.judge.setup
        if not (self.guard.judge.wants(OpeningLoss) and setup.model.vocabulary and setup.model.stock):
            return
        if self.run.trainer is None or setup.custom_loss or setup.label_smoothing:
            self.guard.skip("the loss is not known to be a mean cross-entropy", OpeningLoss)
        elif not setup.model.virtual_tokens and gradients.is_pretrained_language_model(self.run.model):
            self._opening = []

    def _open(self, losses: list[float], step: int, loss: float) -> None:
        losses.append(loss)
        if step != len(losses) or "labels" not in self._batch.columns or not isfinite(loss):
            self._opening = None
        elif step == OPENING_STEPS:
            self._opening = None
            causes = ("label-shift", "padding-in-loss", "attention-mask-wrong", "new-tokens-frozen")
            known = {finding.rule for finding in self.guard.ledger.report.findings}
            if known.isdisjoint((*causes, "loss-scaled-by-accumulation", "tied-weights-broken")):
                self.guard.feed(OpeningLoss(tuple(losses), self._rows))
