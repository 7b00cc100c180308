"""Runs batches through the model and the loss without a trace, to see which of them raise an exception."""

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
"""Builds the batch for the given rows of the dataset."""

MAX_ROWS_RUN_ALONE = 64
"""The rows of a larger batch are not run one by one."""


@dataclass(frozen=True)
class BatchRunner:
    dry_run: ModelDryRun
    setup: Setup
    step: Step

    def exceptions(self, batches: Sequence[Any], *order: Weights) -> list[UserCodeError | None]:
        """The exception that each batch causes, if any. Raises `Unavailable`."""
        return self._run([partial(copy_to, batch) for batch in batches], *order)

    def fact_for(self, error: UserCodeError, batch: Batch, build: Build | None) -> FailedPass:
        """The fact for an exception in this batch's pass. Each row is built and run alone to find those that fail."""
        rows, narrowed = batch.rows, False
        if build is not None and 1 < len(rows) <= MAX_ROWS_RUN_ALONE:
            with suppress(Unavailable):
                alone = self._run([partial(build, [row]) for row in rows], *self.dry_run.cheapest(batch))
                failing = tuple(
                    row for row, row_error in zip(rows, alone, strict=True) if is_same_error(row_error, error)
                )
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


def is_same_error(first: UserCodeError | None, second: UserCodeError) -> bool:
    """Whether both have the same class and line. Messages are not compared, as they may include sizes."""
    if first is None or first.location != second.location:
        return False
    return str(first).partition(":")[0] == str(second).partition(":")[0]
