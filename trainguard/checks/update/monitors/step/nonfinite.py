"""Diagnoses a step whose loss or gradient norm is not finite: the parameter or module, the rows and the rank."""

from dataclasses import replace
from math import isfinite, isnan

import torch

from trainguard.checks.monitor import Run
from trainguard.checks.update.facts.nonfinite import NonfiniteOrigin, NonfiniteStep
from trainguard.checks.update.readers import gradients
from trainguard.checks.update.readers.nonfinite_origin import fails_alone, forward_origin
from trainguard.compat.deepspeed_ import ZeroStep
from trainguard.compat.models import is_sharded
from trainguard.compat.optimizers import local
from trainguard.compat.ownership import user_optimizer_code
from trainguard.core.facts.batch import IGNORE, Batch
from trainguard.distributed.sync import Vote
from trainguard.engine.reporter import Reporter
from trainguard.inspection.source import defined_at


class NonfiniteDiagnosis:
    def __init__(self, run: Run, reporter: Reporter, zero: ZeroStep | None) -> None:
        self._run, self._reporter, self._zero = run, reporter, zero
        self._parameters = gradients.trainable(run.model)
        code = None if zero else user_optimizer_code(run.optimizer)
        self.custom_optimizer = None if code is None else defined_at(code) or "the optimizer"
        self.before_clipping: list[str] | None = None
        """The parameters whose gradients were not finite before clipping spread the NaN to all others."""
        self.reported = False
        """If the run continues after the update, every later step fails for the same reason."""
        self.left_to_optimizer: NonfiniteStep | None = None
        self._explained: NonfiniteStep | None = None

    def note_gradients(self) -> None:
        """The norm is not finite, and clipping has not scaled the gradients yet."""
        if not (gradients.has_scaler(self._run.accelerator) or self.reported):
            self.before_clipping = gradients.nonfinite_gradients(self._parameters)

    def explain(self, batches: list[Batch], losses: list[float], loss: float, norm: float | None) -> None:
        if self.reported:
            return
        suspects = [b for b, value in zip(batches, losses, strict=True) if not isfinite(value) and self._has_target(b)]
        affected: list[str] = []
        in_gradients = False
        if norm is not None and not isfinite(norm):
            affected = self._affected()
            in_gradients = bool(affected) or (isnan(norm) and (is_sharded(self._run.model) or self._zero is not None))
        # An overflowing norm of finite gradients is reported. Gradients that were repaired are not.
        elif not suspects:
            return
        fact = NonfiniteStep(
            loss, norm, in_gradients, _rows_of(suspects or batches), custom_optimizer=self.custom_optimizer
        )
        fact = replace(fact, first=self._reporter.step == 1, no_targets=not any(map(self._has_target, batches)))
        if not in_gradients:
            if not self.before_clipping:
                self._reporter.emit(fact)
        elif self.custom_optimizer is None:
            self.reported = True
            self._report(fact, batches, suspects, affected)
        else:
            # Only the first such step is traced to its origin, as this optimizer may skip many.
            self._explained = self._explained or replace(fact, origin=self._origin(suspects, affected))
            self.left_to_optimizer = replace(fact, origin=self._explained.origin)
            self._reporter.emit(self.left_to_optimizer)

    def check_weights(self) -> None:
        """Call it after a custom optimizer has stepped with gradients that were not finite."""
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
            if (blamed := fact if vote is None else self._blame(vote, fact, batches, bool(suspects))) is not None:
                self._reporter.emit(blamed)

    def _affected(self) -> list[str]:
        if self._zero is None:
            return gradients.nonfinite_gradients(self._parameters)
        shards = self._zero.gradients()
        self.before_clipping = gradients.nonfinite((name, shards.get(id(p))) for name, p in self._parameters)
        return self.before_clipping

    def _blame(self, vote: Vote, fact: NonfiniteStep, batches: list[Batch], suspected: bool) -> NonfiniteStep | None:
        """The all-reduce has spread the NaN to all ranks. If some had it first, only those report it."""
        (known,) = vote([suspected])
        if not known and self._zero is None:
            with self._reporter.catch_internal(NonfiniteStep):
                if failing := fails_alone(self._run.dry_run, batches, stops=self._reporter.would_stop(fact)):
                    suspected, fact = True, replace(fact, rows=_rows_of(failing))
        # Each rank holds a part of a sharded gradient, so the last affected parameter may be known to only one rank.
        names = [name for name, _ in self._parameters]
        local_name = fact.origin.name if fact.origin is not None and fact.origin.kind == "gradient" else None
        known, last = vote([suspected, names.index(local_name) if local_name is not None else -1])
        if known and not suspected:
            return None
        if 0 <= last < len(names) and (local_name is not None or fact.origin is None):
            return replace(fact, origin=NonfiniteOrigin("gradient", names[last]))
        return fact

    def _origin(self, suspects: list[Batch], affected: list[str]) -> NonfiniteOrigin | None:
        stops = self._reporter.would_stop(NonfiniteStep(0, 0, True, (), custom_optimizer=self.custom_optimizer))
        if suspects and (origin := forward_origin(self._run.dry_run, suspects[0], stops=stops)):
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
