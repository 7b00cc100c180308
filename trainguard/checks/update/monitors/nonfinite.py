"""Diagnoses a step whose loss or gradient norm is not finite: the parameter or module, the rows and the rank."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from math import inf, isfinite, isnan
from typing import Any

import torch
from torch import nn

from trainguard.checks.monitor import Run
from trainguard.checks.update.facts import NonfiniteOrigin, NonfiniteStep
from trainguard.checks.update.readers import gradients
from trainguard.compat.deepspeed_ import ZeroStep
from trainguard.compat.models import device_of, hookable, is_sharded
from trainguard.compat.optimizers import local
from trainguard.compat.ownership import user_optimizer_code
from trainguard.core.facts.batch import IGNORE, Batch
from trainguard.distributed.sync import Vote
from trainguard.engine.reporter import Reporter
from trainguard.inspection.batch import copy_to
from trainguard.inspection.source import defined_at
from trainguard.isolation.dry_run import Unavailable, user_code
from trainguard.probes.model_dry_run import ModelDryRun, Subject
from trainguard.probes.traced_pass import Halt


class NonfiniteDiagnosis:
    def __init__(self, run: Run, reporter: Reporter, zero: ZeroStep | None) -> None:
        self._run, self._reporter, self._zero = run, reporter, zero
        self._parameters = gradients.trainable(run.model)
        code = None if zero else user_optimizer_code(run.optimizer)
        self.own_optimizer = None if code is None else defined_at(code) or "the optimizer"
        self.before_clipping: list[str] | None = None
        """The parameters whose gradients were not finite before clipping spread that to all."""
        self.reported = False
        """If the run is allowed to go on after the update, every later step fails for the same cause."""
        self.left_to_optimizer: NonfiniteStep | None = None
        self._explained: NonfiniteStep | None = None

    def explain(self, batches: list[Batch], losses: list[float], loss: float, norm: float | None) -> None:
        if self.reported:
            return
        suspects = [b for b, value in zip(batches, losses, strict=True) if not isfinite(value) and self._has_target(b)]
        affected: list[str] = []
        poisoned = False
        if norm is not None and not isfinite(norm):
            affected = self._affected()
            poisoned = bool(affected) or (isnan(norm) and (is_sharded(self._run.model) or self._zero is not None))
        # A norm that overflows although each gradient is finite is of interest; gradients that were repaired are not.
        elif not suspects:
            return
        fact = NonfiniteStep(loss, norm, poisoned, _rows_of(suspects or batches), own_optimizer=self.own_optimizer)
        fact = replace(fact, first=self._reporter.step == 1, no_targets=not any(map(self._has_target, batches)))
        if not poisoned:
            if not self.before_clipping:
                self._reporter.emit(fact)
        elif self.own_optimizer is None:
            self.reported = True
            self._report(fact, batches, suspects, affected)
        else:
            # Only the first such step is traced to its origin, as this optimizer may skip many.
            self._explained = self._explained or replace(fact, origin=self._origin(suspects, affected))
            self.left_to_optimizer = replace(fact, origin=self._explained.origin)
            self._reporter.emit(self.left_to_optimizer)

    def check_weights(self) -> None:
        """After the step of the user's optimizer, which had gradients that were not finite."""
        fact, self.left_to_optimizer = self.left_to_optimizer, None
        if fact is not None and gradients.nonfinite((name, local(weight)) for name, weight in self._parameters):
            self.reported = True
            self._reporter.emit(replace(fact, applied=True))
            if self._reporter.pending.fatal:
                self._run.sync.raise_without_sync()

    def _report(self, fact: NonfiniteStep, batches: list[Batch], suspects: list[Batch], affected: list[str]) -> None:
        with self._run.sync.meeting(f"nonfinite/{self._reporter.step}") as vote:
            with self._reporter.catch_internal(NonfiniteStep):
                fact = replace(fact, origin=self._origin(suspects, affected))
            if (own := fact if vote is None else self._blame(vote, fact, batches, bool(suspects))) is not None:
                self._reporter.emit(own)

    def _affected(self) -> list[str]:
        if self._zero is None:
            return gradients.nonfinite_gradients(self._parameters)
        shards = self._zero.gradients()
        self.before_clipping = gradients.nonfinite((name, shards.get(id(p))) for name, p in self._parameters)
        return self.before_clipping

    def _blame(self, vote: Vote, fact: NonfiniteStep, batches: list[Batch], suspected: bool) -> NonfiniteStep | None:
        """Reduction has spread the fault to all; only the ranks that had it first speak, if any did."""
        (known,) = vote([suspected])
        if not known and self._zero is None:
            with self._reporter.catch_internal(NonfiniteStep):
                if failing := _fails_alone(self._run.dry_run, batches, stops=self._reporter.would_stop(fact)):
                    suspected, fact = True, replace(fact, rows=_rows_of(failing))
        # Each rank holds a part of a sharded gradient, so the last affected parameter may be known to one alone.
        names = [name for name, _ in self._parameters]
        own = fact.origin.name if fact.origin is not None and fact.origin.kind == "gradient" else None
        known, last = vote([suspected, names.index(own) if own is not None else -1])
        if known and not suspected:
            return None
        if 0 <= last < len(names) and (own is not None or fact.origin is None):
            return replace(fact, origin=NonfiniteOrigin("gradient", names[last]))
        return fact

    def _origin(self, suspects: list[Batch], affected: list[str]) -> NonfiniteOrigin | None:
        stops = self._reporter.would_stop(NonfiniteStep(0, 0, True, (), own_optimizer=self.own_optimizer))
        if suspects and (origin := _forward_origin(self._run.dry_run, suspects[0], stops=stops)):
            return origin
        if self.before_clipping is not None:
            affected = self.before_clipping
        elif len(affected) == sum(p.grad is not None for _, p in self._parameters):
            return None  # Clipping may have spread it.
        # The backward pass reaches the last parameters first.
        return NonfiniteOrigin("gradient", affected[-1]) if affected else None

    def _has_target(self, batch: Batch) -> bool:
        labels = batch.values.get("shift_labels", batch.values.get("labels"))
        if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
            return True
        shifted = self._reporter.setup.model.causal and labels.ndim == 2 and "shift_labels" not in batch.values
        return bool(((labels[:, 1:] if shifted else labels) != IGNORE).any())


def _rows_of(batches: list[Batch]) -> tuple[int, ...]:
    return tuple(row for batch in batches for row in batch.rows)


def _forward_origin(dry_run: ModelDryRun, batch: Batch, *, stops: bool) -> NonfiniteOrigin | None:
    """Where the first value that is not finite appears in the forward pass."""
    inputs = copy_to(batch.values)
    for key, value in inputs.items():
        if origin := _origin_in("input", key, value, batch):
            return origin
    if weights := gradients.nonfinite((name, local(parameter)) for name, parameter in dry_run.model.named_parameters()):
        return NonfiniteOrigin("weight", weights[0])

    def experiment(subject: Subject) -> NonfiniteOrigin | None:
        found: list[NonfiniteOrigin] = []

        def look(path: str, module: nn.Module, args: Any, output: Any) -> None:
            first = output[0] if isinstance(output, tuple) and output else output
            if origin := _origin_in("output", path, first, batch):
                found.append(origin)
                raise Halt

        allowed = hookable(subject.model)
        with ExitStack() as hooks, suppress(Halt), torch.no_grad():
            for path, module in subject.model.named_modules():
                if path and module in allowed:
                    hooks.enter_context(module.register_forward_hook(partial(look, path)))
            subject.loss(copy_to(inputs, device_of(subject.model)))
        return next(iter(found), None)

    with suppress(Unavailable):  # That only leaves the finding without a module.
        return dry_run.run_before_stopping(experiment, batch, stops=stops)
    return None


def _fails_alone(dry_run: ModelDryRun, batches: list[Batch], *, stops: bool) -> list[Batch]:
    """The batches whose gradients are not finite on this replica, before those of other ranks are mixed in."""
    if not batches:
        return []
    everything = [copy_to(batch.values) for batch in batches]

    def fails(subject: Subject, inputs: Any) -> bool:
        weights = [parameter for parameter in subject.model.parameters() if parameter.requires_grad]
        extremes: list[torch.Tensor] = []

        def note(gradient: torch.Tensor) -> torch.Tensor:
            """What it returns takes no memory, so that there is no second set of gradients."""
            if gradient.is_sparse or not gradient.numel():
                return gradient
            extremes.append(torch.stack(gradient.aminmax()).cpu())
            return gradient.new_zeros(()).expand_as(gradient)

        # Unlike `backward`, `grad` accumulates nothing, so DDP does not hear of it.
        with ExitStack() as hooks, user_code(), torch.enable_grad():
            for weight in weights:
                hooks.enter_context(weight.register_hook(note))
            loss = subject.call(copy_to(inputs, device_of(subject.model)))["loss"]
            found = torch.autograd.grad(loss, weights, allow_unused=True)
        sparse = [gradient for gradient in found if gradient is not None and gradient.is_sparse]
        return bool(gradients.nonfinite(("", each) for each in (*extremes, *sparse)))

    with suppress(Unavailable):
        largest = max(batches, key=dry_run.work_of)
        failing = dry_run.run_before_stopping(lambda it: [fails(it, x) for x in everything], largest, stops=stops)
        return [batch for batch, failed in zip(batches, failing, strict=True) if failed]
    return []


def _origin_in(kind: str, name: str, value: Any, batch: Batch) -> NonfiniteOrigin | None:
    if not (isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel()):
        return None
    has_rows = value.shape[:1] == (len(batch.rows),)
    # Reductions keep a NaN, and need no memory of the tensor's size.
    rows = value if has_rows else value[None]
    axes = tuple(range(1, rows.ndim + 1))
    bad = ~(rows[..., None].amax(axes) < inf)
    if kind != "output" and "mask" not in name:  # Masks hold minus infinity on purpose.
        bad |= rows[..., None].amin(axes).isneginf()
    if not any(flags := bad.tolist()):
        return None
    if not has_rows:
        return NonfiniteOrigin(kind, name)
    return NonfiniteOrigin(kind, name, tuple(row for row, flag in zip(batch.rows, flags, strict=True) if flag))
