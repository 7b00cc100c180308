"""Finds a batch on which the model or the loss raises, and decides whether the real run would too.

A dry run differs from the run: it has no GPU, perhaps no weights, and training has not begun. An exception counts only
once each of those is ruled out as its cause.

So a failing batch is run again as training would run it. It is `forward-failed` if other rows pass, or if it raises on
real weights or in the same way on a tiny model. It is skipped if the exception is about a GPU, half precision, a
process group or a missing package, or if the tiny model accepts it. Otherwise the check is incomplete.
"""

import re
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from trainguard.checks.batch.readers.failing_rows import BatchRunner, Build, is_same_error
from trainguard.compat.ownership import user_method
from trainguard.compat.transformers_ import evaluating, first_step
from trainguard.core.catalogue import error_that_may_break_a_pass
from trainguard.core.facts.batch import Batch
from trainguard.core.facts.crash import Crash
from trainguard.core.facts.forward import FailedPass
from trainguard.core.findings import Unknown
from trainguard.core.wording import fix_first
from trainguard.engine.errors import InternalError
from trainguard.isolation.dry_run import Unavailable, UserCodeError
from trainguard.probes.model_dry_run import MAX_REAL_PASS_WORK
from trainguard.probes.steps import evaluation_step, opening_step, training_step
from trainguard.probes.traced_pass import TracedPass
from trainguard.runtime.guard import Guard

MAX_BATCHES = 64
"""This many of the first batches are run, as long as together they cost no more than one pass on fake weights."""
MAX_BATCHES_WITHOUT_WEIGHTS = 8
"""This many are run on fake weights if the pass includes custom code, which may raise for some values."""
_NEEDS_MACHINE = re.compile(
    r"cuda|\bgpus?\b|device|nvidia|triton|flash.att|\bhalf\b|float16|\bmeta\b|process group|'CPU'|No module named",
    re.IGNORECASE,
)


class _Drawn(NamedTuple):
    inputs: Any
    batch: Batch


class PassCheck:
    """Give it each batch of a split right after the guard has checked it, and then call `conclude`."""

    def __init__(self, guard: Guard, build: Build | None) -> None:
        self._guard, self._reporter, self._build = guard, guard.reporter, build
        self._dry_run, self._trains = guard.run.dry_run, guard.reporter.split == "train"
        self._passes = BatchRunner(
            self._dry_run, guard.reporter.setup, training_step if self._trains else evaluation_step
        )
        self._opening: list[_Drawn] = []
        self._work = 0.0
        self._largest: _Drawn | None = None
        """None if it has already been run. The largest batch is the first to exceed a limit of the model."""
        self._largest_size = 0
        self._raised: _Drawn | None = None
        self._good_batch: _Drawn | None = None
        self._all_are_run = self._dry_run.has_real_weights

    def add(self, inputs: Any, batch: Batch, *, is_real: bool) -> None:
        """Without `is_real`, training never builds this batch, so a failure on it proves nothing."""
        drawn, traced = _Drawn(inputs, batch), self._guard.checker.last_trace
        if not batch.columns or not (is_real or (traced and traced.exception is None)):
            self._all_are_run = False
            return
        self._all_are_run &= traced is None or traced.weights == "real"
        if (size := sum(prod(column.shape) for column in batch.columns.values())) > self._largest_size:
            self._largest_size, self._largest = size, drawn if traced is None else None
        if traced is None:
            self._keep_if_cheap(drawn)
        elif traced.unavailable is not None:
            self._reporter.skip(traced.unavailable, FailedPass)
        elif traced.exception is None:
            self._good_batch = self._good_batch or drawn
        elif _is_unexplained(traced):
            self._raised = self._raised or drawn

    def conclude(self) -> None:
        reporter, trainer = self._reporter, self._guard.run.trainer
        if not reporter.wants(FailedPass):
            return
        if cause := error_that_may_break_a_pass(reporter.report.findings):
            reporter.add(Unknown(rule, fix_first(cause)) for rule in reporter.rules.readers(FailedPass))
            return
        if not self._trains and (
            trainer is None or evaluating.has_custom_evaluation(trainer) or not evaluating.has_stock_step(trainer)
        ):
            return  # Only that code knows what it does with a batch.
        try:
            if suspect := self._raised or self._first_to_raise():
                self._judge(suspect)
            elif self._good_batch or self._opening:
                self._found_nothing()
        except Unavailable as reason:
            reporter.skip(f"the model cannot be run in a dry run ({reason})", FailedPass)

    def _found_nothing(self) -> None:
        self._reporter.checked(FailedPass)
        if not self._all_are_run:
            self._reporter.leave_to_run(
                "the check tried some batches, and only training runs every batch through the real weights", FailedPass
            )

    def _keep_if_cheap(self, drawn: _Drawn) -> None:
        if self._work <= MAX_REAL_PASS_WORK:
            self._work += self._dry_run.work_of(drawn.batch)
        is_cheap = len(self._opening) < MAX_BATCHES and self._work <= MAX_REAL_PASS_WORK
        self._all_are_run &= is_cheap
        if is_cheap or (len(self._opening) < MAX_BATCHES_WITHOUT_WEIGHTS and not self._reporter.setup.library_pass):
            self._opening.append(drawn)

    def _first_to_raise(self) -> _Drawn | None:
        largest = (
            [] if self._largest is None or any(self._largest is each for each in self._opening) else [self._largest]
        )
        passes = replace(self._passes, step=opening_step(self._guard.run.trainer)) if self._trains else self._passes
        for group in filter(None, (self._opening, largest)):
            errors = passes.exceptions([each.inputs for each in group], *self._dry_run.cheapest(group[-1].batch))
            if any(errors):
                return next(each for each, error in zip(group, errors, strict=True) if error is not None)
        return None

    def _judge(self, suspect: _Drawn) -> None:
        reporter, checker = self._reporter, self._guard.checker
        traced = checker.trace_in_dry_run(*suspect, [], self._passes.step)
        if traced.unavailable is not None:
            self._mark_incomplete(
                f"the forward pass raises, and could not be repeated as in training: {traced.unavailable}"
            )
            return
        for fact in (*traced.facts, *traced.of_exception):
            reporter.emit(fact)
        if (error := traced.exception) is None:
            checker.learn(traced.reshapes, traced.attending, suspect.batch)
            self._all_are_run = False
            self._found_nothing()
        elif _is_unexplained(traced) and first_step.has_custom_loop(self._guard.run.trainer):
            self._mark_incomplete(f"outside the trainer's custom training loop, the forward pass raises {error}")
        elif _is_unexplained(traced):
            failure = self._passes.fact_for(error, suspect.batch, self._build)
            if failure.narrowed or self._is_certain(error, suspect, traced):
                reporter.emit(failure)

    def _is_certain(self, error: UserCodeError, suspect: _Drawn, traced: TracedPass) -> bool:
        if self._good_batch and self._passes.exceptions([self._good_batch.inputs], traced.weights or "fake") == [None]:
            return True
        if _NEEDS_MACHINE.search(str(error)):
            raise Unavailable(f"it needs the training machine: {error}")
        if user_method(self._guard.run.trainer, "train"):
            self._mark_incomplete(
                f"without the setup in the trainer's custom `train` method, the forward pass raises {error}"
            )
            return False
        if not (self._trains or self._reporter.setup.library_pass):
            raise Unavailable(f"evaluation may need what training prepares: {error}")
        if traced.weights == "real":
            return True
        try:
            (with_values,) = self._passes.exceptions([suspect.inputs], "tiny")
        except Unavailable:
            self._mark_incomplete(
                f"without weights the forward pass raises {error}; "
                "`trainguard check --load-weights ...` tries the real weights"
            )
            return False
        if not is_same_error(with_values, error):
            raise Unavailable(f"on fake tensors, {error}")
        return True

    def _mark_incomplete(self, reason: str) -> None:
        """An exception that was seen and not explained makes the report incomplete."""
        self._reporter.add(InternalError(rule, reason) for rule in self._reporter.rules.readers(FailedPass))


def _is_unexplained(traced: TracedPass) -> bool:
    return any(isinstance(fact, Crash) for fact in traced.of_exception)
