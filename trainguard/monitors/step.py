"""Observes each optimizer step: its loss, its gradient norm, and what becomes of the weights."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import isfinite, isnan, nan
from typing import Any

import torch

from trainguard.compat import optimizers
from trainguard.compat.deepspeed_ import ZeroStep
from trainguard.compat.models import is_sharded
from trainguard.compat.transformers_.trainer import Patches
from trainguard.distributed.barrier import barrier_with_timeout
from trainguard.facts.batch import IGNORE, Batch
from trainguard.facts.update import (
    GradientReach,
    Movements,
    NonfiniteOrigin,
    NonfiniteStep,
    OpeningLoss,
    RoundedMovements,
    SkippedSteps,
    StepLoss,
)
from trainguard.inspection import gradients
from trainguard.monitors.base import Monitor
from trainguard.monitors.history import History
from trainguard.monitors.weights import WeightWatch, can_watch
from trainguard.probes.nonfinite import fails_alone, forward_origin

OPENING_STEPS = 2
_OF_WEIGHTS = (GradientReach, Movements, RoundedMovements)


class StepMonitor(Monitor):
    """Makes the one read from the device that a step is allowed."""

    facts = (StepLoss, NonfiniteStep, SkippedSteps, OpeningLoss, *_OF_WEIGHTS)

    def setup(self) -> None:
        self.history = History()
        self._data = self.guard.ledger.report._data
        self._data.loss_history, self._data.latest = self.history.points, None
        self._patches = Patches()
        self._parameters: gradients.Named = []
        self._weights: WeightWatch | None = None
        self._zero: ZeroStep | None = None
        self._opening: list[float] | None = None
        self._batch = Batch({}, {})
        self._sees_gradients = self._scaled = self._overflowed = self._stopped = self._sharded = False
        self._skipped = 0
        self._rows: tuple[int, ...] = ()
        self._new_step()

    def _new_step(self) -> None:
        self._batches: list[Batch] = []
        self._losses: list[torch.Tensor] = []
        self._returned_norm: Any = None
        self._reading: tuple[list[float], float | None] | None = None
        self._before_clipping: list[str] | None = None
        if self._zero is not None:
            self._zero.clear()

    def preflight(self) -> None:
        self.guard.skip("it needs a running optimizer", *self.facts)

    def start(self) -> None:
        guard, run = self.guard, self.run
        self._parameters = gradients.trainable(run.model)
        self._sharded = is_sharded(run.model)
        scaler = getattr(run.accelerator, "scaler", None)
        self._scaled = scaler is not None and scaler.is_enabled()
        self._sees_gradients = not optimizers.updates_in_backward(run.accelerator, run.optimizer)
        if self._sees_gradients:
            self._patches.wrap(run.accelerator, "clip_grad_norm_", self._clip)
            self._patches.wrap(run.trainer, optimizers.MIXED_MESH_NORM, self._clip)
        elif ZeroStep.fits(run.optimizer):
            self._zero = ZeroStep(run.optimizer, self._patches, self._before_zero_update)
            guard.skip("DeepSpeed keeps the gradients and the master weights to itself", *_OF_WEIGHTS)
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
        if self._sharded and self._reading is None and self._returned_norm is None:
            norm = self._agreed(norm)
        # Trainer has divided each loss for accumulation by now; a plain loop leaves that to `backward`.
        loss = sum(losses) / (len(losses) if self.run.trainer is None else 1)
        step, finite_norm = self.guard.step or 0, norm is None or isfinite(norm)
        self._rows = tuple(row for batch in self._batches for row in batch.rows)
        self._overflowed = not finite_norm
        self._data.latest = point = (step, loss, norm)
        self.history.add(point)
        if isfinite(loss) and finite_norm:
            self.guard.feed(StepLoss(step, loss, self._rows))
        elif self._applies(finite_norm=finite_norm) and not self._stopped:
            self._explain(losses, loss, norm)
        if self._opening is not None:
            self._open(self._opening, step, loss)
        if self._weights is not None and finite_norm:
            self._weights.before_update(norm)
        self._new_step()

    def after_update(self) -> None:
        if self._scaled or self._zero is not None:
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

    def _agreed(self, norm: float | None) -> float | None:
        """A collective. Unclipped shards have no common norm, and a rank whose own are sound would update them."""
        if self._scaled or not (self._sees_gradients and self.guard.judge.wants(NonfiniteStep)):
            return norm
        own = norm is not None and not isfinite(norm) and bool(gradients.nonfinite_gradients(self._parameters))
        (anywhere,) = self.guard.ledger.ranks.vote([own])
        return nan if anywhere else norm

    def _applies(self, *, finite_norm: bool) -> bool:
        """Whether gradients that can be seen are about to be applied."""
        if self._zero is not None:
            return self._zero.applies
        return self._sees_gradients and (finite_norm or not self._scaled)

    def _before_zero_update(self) -> None:
        with self.guard.contained("nonfinite-update"):
            self.before_update()
        if self.guard.ledger.has_fatal_finding:
            self.guard.ledger.abandon(None)

    def _clip(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        norm = optimizers.clip_with_norm_hook(partial(original, *args, **kwargs), self._look)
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
        if self._zero is not None:
            return self._zero.norm()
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
        ledger = self.guard.ledger
        affected: list[str] = []
        poisoned = together = False
        if norm is not None and not isfinite(norm):
            affected = self._affected()
            poisoned = bool(affected) or (isnan(norm) and (self._sharded or self._zero is not None))
            together = poisoned and barrier_with_timeout(ledger.ranks, f"nonfinite/{self.guard.step}")
        # A norm that overflows although each gradient is finite is of interest; gradients that were repaired are not.
        elif not suspects:
            return
        if not poisoned and self._before_clipping:
            return
        fact: NonfiniteStep | None = NonfiniteStep(loss, norm, poisoned, _rows_of(suspects or self._batches))
        if poisoned and fact is not None:
            self._stopped = True  # If the run is allowed to go on, every later step fails for the same cause.
            with self.guard.contained("nonfinite-update"):
                fact = replace(fact, origin=self._origin(suspects, affected))
            if together:
                fact = self._blame(fact, suspected=bool(suspects))
        if fact is not None:
            self.guard.feed(fact)
        if together:
            ledger.settle()

    def _affected(self) -> list[str]:
        if self._zero is None:
            return gradients.nonfinite_gradients(self._parameters)
        shards = self._zero.gradients()
        self._before_clipping = gradients.nonfinite((name, shards.get(id(p))) for name, p in self._parameters)
        return self._before_clipping

    def _blame(self, fact: NonfiniteStep, *, suspected: bool) -> NonfiniteStep | None:
        """A collective. Reduction has spread the fault to all; only the ranks that had it first speak, if any did."""
        ranks, rehearsal = self.guard.ledger.ranks, self.guard.rehearsal
        (known,) = ranks.vote([suspected])
        if not known and self._zero is None:
            with self.guard.contained("nonfinite-update"):
                if failing := fails_alone(rehearsal.model, self._batches, *rehearsal.owners):
                    suspected, fact = True, replace(fact, rows=_rows_of(failing))
        # Each rank holds a part of a sharded gradient, so the last affected parameter may be known to one alone.
        names = [name for name, _ in self._parameters]
        own = fact.origin.name if fact.origin is not None and fact.origin.kind == "gradient" else None
        known, last = ranks.vote([suspected, names.index(own) if own is not None else -1])
        if known and not suspected:
            return None
        if 0 <= last < len(names) and (own is not None or fact.origin is None):
            return replace(fact, origin=NonfiniteOrigin("gradient", names[last]))
        return fact

    def _origin(self, suspects: list[Batch], affected: list[str]) -> NonfiniteOrigin | None:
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
        return NonfiniteOrigin("gradient", affected[-1]) if affected else None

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
        elif not optimizers.MARKS_LOADED:
            self.guard.skip("transformers 4.57 does not record which weights it loaded", OpeningLoss)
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


def _rows_of(batches: list[Batch]) -> tuple[int, ...]:
    return tuple(row for batch in batches for row in batch.rows)
