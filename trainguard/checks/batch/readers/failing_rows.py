"""Runs batches through the model and the loss without a trace, to see which of them raise."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from trainguard.core.facts.batch import Batch
from trainguard.core.facts.forward import FailedPass
from trainguard.core.facts.setup import Setup
from trainguard.inspection.batch import copy_to
from trainguard.isolation.dry_run import Unavailable, UserCodeError, user_code
from trainguard.probes.fake_weights import needs_values
from trainguard.probes.model_dry_run import ModelDryRun, Subject, Weights
from trainguard.probes.traced_pass import Halt, ModelEnd, Step

Build = Callable[[list[int]], Any]
"""Makes the batch of some rows of the data set."""

MOST_ROWS = 64
"""A larger batch is not taken apart."""


@dataclass(frozen=True)
class Passes:
    dry_run: ModelDryRun
    setup: Setup
    step: Step

    def exceptions(self, batches: Sequence[Any], *order: Weights) -> list[UserCodeError | None]:
        """What the pass of each batch raises. Raises `Unavailable`."""
        return self._run([partial(copy_to, batch) for batch in batches], *order)

    def fact_for(self, error: UserCodeError, batch: Batch, build: Build | None) -> FailedPass:
        """For an exception of the batch's pass. Each of its rows is built and run alone."""
        rows, narrowed = batch.rows, False
        if build is not None and 1 < len(rows) <= MOST_ROWS:
            with suppress(Unavailable):
                alone = self._run([partial(build, [row]) for row in rows], *self.dry_run.cheapest(batch))
                failing = tuple(row for row, own in zip(rows, alone, strict=True) if is_like(own, error))
                if narrowed := bool(failing) and None in alone:
                    rows = failing
        shapes = {key: column.shape for key, column in batch.columns.items()}
        return FailedPass(str(error), error.location, rows, narrowed, shapes)

    def _run(self, makers: Sequence[Callable[[], Any]], *order: Weights) -> list[UserCodeError | None]:
        def experiment(subject: Subject) -> list[UserCodeError | None]:
            end = ModelEnd(subject.model, self.setup)
            return [self._attempt(subject, end, make) for make in makers]

        return self.dry_run.run(experiment, *order)

    def _attempt(self, subject: Subject, end: ModelEnd, make: Callable[[], Any]) -> UserCodeError | None:
        with user_code():
            inputs, end.reached = make(), False
        try:
            with torch.no_grad(), suppress(Halt):
                self.step(subject, inputs)
        except UserCodeError as error:
            if not (subject.weights == "fake" and needs_values(error)):
                return error
            if not end.reached:
                raise Unavailable(f"on fake tensors, {error}") from error
        return None


def is_like(first: UserCodeError | None, second: UserCodeError) -> bool:
    """Whether they are of one class and from one line. Their messages may name sizes."""
    if first is None or first.location != second.location:
        return False
    return str(first).partition(":")[0] == str(second).partition(":")[0]
