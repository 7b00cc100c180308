"""Diagnoses a step whose loss or gradient norm is not finite: the parameter or module, the rows and the rank."""

from dataclasses import replace
from math import isfinite, isnan

import torch

from trainguard.compat.deepspeed_ import ZeroStep
from trainguard.compat.models import is_sharded
from trainguard.compat.optimizers import local
from trainguard.compat.ownership import user_optimizer_code
from trainguard.engine.reporter import Reporter
from trainguard.facts.batch import IGNORE, Batch
from trainguard.facts.update import NonfiniteOrigin, NonfiniteStep
from trainguard.inspection import gradients
from trainguard.inspection.source import defined_at
from trainguard.monitors.base import Run
from trainguard.probes.nonfinite import fails_alone, forward_origin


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
            if self._reporter.fatal:
                self._run.sync.raise_without_sync()

    def _report(self, fact: NonfiniteStep, batches: list[Batch], suspects: list[Batch], affected: list[str]) -> None:
        sync = self._run.sync
        together = sync.ranks.barrier_with_timeout(f"nonfinite/{self._reporter.step}")
        with self._reporter.catch_internal(NonfiniteStep):
            fact = replace(fact, origin=self._origin(suspects, affected))
        if (own := self._blame(fact, batches, suspected=bool(suspects)) if together else fact) is not None:
            self._reporter.emit(own)
        if together:
            sync.sync_and_raise()

    def _affected(self) -> list[str]:
        if self._zero is None:
            return gradients.nonfinite_gradients(self._parameters)
        shards = self._zero.gradients()
        self.before_clipping = gradients.nonfinite((name, shards.get(id(p))) for name, p in self._parameters)
        return self.before_clipping

    def _blame(self, fact: NonfiniteStep, batches: list[Batch], *, suspected: bool) -> NonfiniteStep | None:
        """A collective. Reduction has spread the fault to all; only the ranks that had it first speak, if any did."""
        ranks = self._run.sync.ranks
        (known,) = ranks.vote([suspected])
        if not known and self._zero is None:
            with self._reporter.catch_internal(NonfiniteStep):
                if failing := fails_alone(self._run.dry_run, batches, stops=self._reporter.would_stop(fact)):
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
        stops = self._reporter.would_stop(NonfiniteStep(0, 0, True, (), own_optimizer=self.own_optimizer))
        if suspects and (origin := forward_origin(self._run.dry_run, suspects[0], stops=stops)):
            return origin
        if self.before_clipping is not None:
            affected = self.before_clipping
        elif len(affected) == sum(p.grad is not None for _, p in self._parameters):
            return None  # Clipping may have spread it.
        # The backward pass reaches the last parameters first.
        return NonfiniteOrigin("gradient", affected[-1]) if affected else None

    def _has_target(self, batch: Batch) -> bool:
        labels = batch.values.get("labels")
        if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
            return True
        shifted = self._reporter.setup.model.causal and labels.ndim == 2
        return bool(((labels[:, 1:] if shifted else labels) != IGNORE).any())


def _rows_of(batches: list[Batch]) -> tuple[int, ...]:
    return tuple(row for batch in batches for row in batch.rows)
