"""Has the batch rules judge each batch, and decides whether its pass has to be traced."""

from math import prod
from typing import Any

from trainguard.batches.collate import CollatedBatch
from trainguard.batches.plan import BatchPlans
from trainguard.engine.reporter import Reporter
from trainguard.facts.batch import Alias, Batch
from trainguard.facts.forward import IllegalView, IndexOutOfRange
from trainguard.facts.layout import DeclaredShape, LinearCall
from trainguard.facts.moments import AtBatch
from trainguard.inspection.batch import batch_facts, role_of
from trainguard.monitors.base import Run
from trainguard.probes.traced_pass import TracedPass, trace_in_dry_run
from trainguard.runtime.monitor_set import MonitorSet
from trainguard.tracing.attention import AttentionWatch
from trainguard.tracing.bounds import IndexBounds


class CheckedBatch:
    __slots__ = ("batch", "candidates", "inputs")

    def __init__(self, inputs: Any, batch: Batch) -> None:
        self.inputs, self.batch = inputs, batch
        self.candidates: list[IndexOutOfRange] | None = None
        """Set if the real pass is to be traced: the indices that look out of range."""


class BatchChecker:
    def __init__(self, reporter: Reporter, run: Run, monitors: MonitorSet, attention: AttentionWatch) -> None:
        self._reporter, self._run, self._monitors, self._attention = reporter, run, monitors, attention
        self.bounds, self.plans = IndexBounds(reporter.setup), BatchPlans()
        self.has_compiled_parts = False
        """A trace of the real pass does not see into those, so an index is followed in a dry run."""
        self._has_user_rules = reporter.wants(AtBatch)

    def check(self, collated: CollatedBatch, *, will_pass: bool = True) -> CheckedBatch:
        """Without `will_pass`, the guard will not see the batch go through the model."""
        reporter, unrepaired = self._reporter, False
        for fact in collated.facts:
            reporter.emit(fact)
            unrepaired |= isinstance(fact, Alias) and fact.outcome in ("rewritten", "untraced")
        if collated.error is not None:
            return CheckedBatch(None, Batch({}, {}))
        inputs, batch = collated.inputs, collated.batch or batch_facts(collated.inputs)
        if collated.batch is None:
            batch.rows = collated.rows_of(0, self._run.sync.ranks.size)
        checked, coverage = CheckedBatch(inputs, batch), reporter.report.coverage
        size = len(inputs) if isinstance(inputs, list) else 0
        for key, column in batch.columns.items():
            size = size or (column.shape[0] if column.shape else 0)
            if role_of(key) == "ids":
                coverage.tokens += prod(column.shape)
        coverage.batches += 1
        coverage.rows += len(batch.rows) or size
        if self._has_user_rules:
            reporter.emit(AtBatch(batch.values or inputs, reporter.step, reporter.split, batch.rows))
        if not batch.columns:
            reporter.skip("the batch is no mapping of tensors", Batch, IndexOutOfRange, Alias)
            return checked
        # If the loss code is the user's own, it may yet take the ignore index out of the inputs.
        if not (unrepaired and (reporter.setup.library_pass or not reporter.live)) and not self.plans.passes(batch):
            self._judge(checked, will_pass=will_pass)
        if reporter.split == "train" and not reporter.fatal:
            self._monitors.send_batch(inputs, batch)
        return checked

    def trace_in_dry_run(self, checked: CheckedBatch, candidates: list[IndexOutOfRange]) -> TracedPass:
        reporter = self._reporter
        traced = trace_in_dry_run(
            self._run.dry_run,
            reporter.setup,
            self.bounds,
            checked.inputs,
            checked.batch,
            candidates,
            reporter.would_stop,
        )
        self.plans.forget()
        return traced

    def _judge(self, checked: CheckedBatch, *, will_pass: bool) -> None:
        reporter, batch = self._reporter, checked.batch
        reporter.add(faults := reporter.rules.judge(batch, reporter.setup))
        candidates = self.bounds.candidates(batch) if reporter.wants(IndexOutOfRange) else []
        new = self.plans.is_new() and reporter.wants(IndexOutOfRange, IllegalView, LinearCall, DeclaredShape)
        if not (candidates or new):
            if not faults:
                self.plans.approve(batch, self.bounds)
        elif self._run.traceable and will_pass and not (candidates and self.has_compiled_parts):
            checked.candidates = candidates
        else:
            traced = self.trace_in_dry_run(checked, candidates)
            # Live, an exception is left to the real step, whose own is proof. An index must not get that far.
            late = [fact for fact in traced.of_exception if not reporter.live or isinstance(fact, IndexOutOfRange)]
            for fact in traced.facts + late:
                reporter.emit(fact)
            if traced.unavailable is None:
                self._attention.learn(traced.reshapes, traced.attending)
            else:
                reporter.skip(traced.unavailable, IllegalView)
