"""Runs the batch rules on each batch, and decides whether its forward pass must be traced."""

from collections import deque
from collections.abc import Collection, Mapping
from math import prod
from typing import Any

from trainguard.batches.collate import CollatedBatch
from trainguard.checks.batch.facts import AcceptedBatch, Alias, BuildFailure, RowWrite
from trainguard.checks.batch.readers.fast_path import BatchPlans
from trainguard.checks.data.facts import AbsentColumns
from trainguard.checks.labels.facts import DroppedColumns, IgnoredMask
from trainguard.checks.layout.facts.kernels import ContractViolation, LoadFailure
from trainguard.checks.layout.facts.shapes import DeclaredShape, LinearCall
from trainguard.checks.layout.readers.attention import AttentionWatch
from trainguard.checks.monitor import Run
from trainguard.checks.run.facts.memory import OutOfMemory
from trainguard.compat.trl_rollouts import needs_prompt_column
from trainguard.core.facts.batch import Batch
from trainguard.core.facts.forward import FailedPass, IllegalView, IndexOutOfRange
from trainguard.core.facts.moments import AtBatch
from trainguard.core.facts.supervision import Supervision
from trainguard.engine.errors import InternalError
from trainguard.engine.reporter import Reporter
from trainguard.inspection.batch import PARTS, batch_facts
from trainguard.probes.model_dry_run import Subject
from trainguard.probes.steps import opening_step
from trainguard.probes.traced_pass import Step, TracedPass, trace_in_dry_run
from trainguard.runtime.monitor_set import MonitorSet

NO_BATCH = Batch({}, {})

_REMEMBERED_WIDTHS = 64
_ROW_FACTS = (RowWrite, DroppedColumns, IgnoredMask)
_TRACE_FACTS = (IllegalView, LinearCall, DeclaredShape, ContractViolation)
_RANGE_RULES = {
    "token": "token-id-out-of-range",
    "position": "position-out-of-range",
    "token type": "token-type-out-of-range",
    "label": "label-out-of-range",
}


class BatchChecker:
    def __init__(self, reporter: Reporter, run: Run, monitors: MonitorSet, attention: AttentionWatch) -> None:
        self._reporter, self._run, self._monitors, self._attention = reporter, run, monitors, attention
        self.plans = BatchPlans()
        self.widths: deque[int] = deque(maxlen=_REMEMBERED_WIDTHS)
        """The sequence lengths of the latest batches."""
        self.has_compiled_parts = False
        """A trace of the real pass cannot look inside compiled code, so indices are then followed in a dry run."""
        self.has_user_rules = reporter.wants(AtBatch)
        self.last_trace: TracedPass | None = None
        """In preflight: the dry run of the latest batch, if it had one."""
        run.dry_run.on_failure = lambda reason: reporter.emit(InternalError("dry run", reason))

    def check(self, collated: CollatedBatch, *, will_pass: bool = True) -> Batch:
        """Without `will_pass`, the guard will not see the batch go through the model."""
        reporter, unrepaired, self.last_trace = self._reporter, False, None
        for fact in collated.facts:
            reporter.emit(fact)
            unrepaired |= isinstance(fact, Alias) and fact.outcome in ("rewritten", "untraced")
        if collated.error is not None:
            return NO_BATCH
        inputs = collated.inputs
        if (batch := collated.batch) is None:
            batch = collated.batch = batch_facts(inputs, collated.rows_of(0, self._run.sync.ranks.size))
        self.count(inputs, batch)
        if self.has_user_rules:
            reporter.emit(AtBatch(batch.values or inputs, reporter.step, reporter.split, batch.rows))
        if not batch.columns:
            if not reporter.setup.generates:
                reporter.skip("the batch contains no dense tensors", Batch, IndexOutOfRange, Alias)
            elif isinstance(inputs, list) and inputs and isinstance(inputs[0], Mapping):
                self._require_prompt(inputs[0])
            return batch
        # A custom loss may still remove the ignore index from the inputs.
        if not (unrepaired and (reporter.setup.library_pass or not reporter.live)) and not self.plans.passes(batch):
            self._judge(collated, batch, will_pass=will_pass)
        if reporter.split == "train" and not reporter.pending.fatal:
            self._monitors.send_batch(inputs, batch)
        return batch

    def count(self, inputs: Any, batch: Batch) -> None:
        coverage = self._reporter.report.coverage
        size = len(batch.rows) or (len(inputs) if isinstance(inputs, list) else 0)
        for shape, _, role, _, _ in batch.columns.values():
            size = size or (shape[0] if shape else 0)
            if role == "ids":
                coverage.tokens += prod(shape)
                self.widths += shape[-1:]
        coverage.batches, coverage.rows = coverage.batches + 1, coverage.rows + size

    def check_prompts(self, collated: CollatedBatch) -> Batch:
        """Checks the prompts that the trainer has built from the rows of an already checked batch."""
        reporter, batch, self.last_trace = self._reporter, collated.batch, None
        assert batch is not None
        if not self.plans.passes(batch):
            self._judge(collated, batch, will_pass=False)
        if reporter.split == "train" and not reporter.pending.fatal:
            self._monitors.send_batch(collated.inputs, batch)
        return batch

    def _require_prompt(self, row: Mapping[str, Any]) -> None:
        if "prompt" not in row and needs_prompt_column(self._run.trainer):
            self._reporter.emit(AbsentColumns(tuple(row), (("prompt",),), None))

    def trace_in_dry_run(
        self, inputs: Any, batch: Batch, candidates: list[IndexOutOfRange], step: Step = Subject.loss
    ) -> TracedPass:
        run, setup, stops = self._run, self._reporter.setup, self._reporter.would_stop
        traced = trace_in_dry_run(run.dry_run, setup, run.bounds, inputs, batch, candidates, stops, step)
        self.plans.forget()
        return traced

    def learn(self, reshapes: Mapping[str, int], attending: Collection[str], batch: Batch) -> None:
        """A traced pass of the batch has succeeded, in the real run or in a dry run."""
        self._attention.learn(reshapes, attending)
        self._reporter.checked(*_TRACE_FACTS)
        if batch.columns:
            self._reporter.emit(AcceptedBatch(batch))
        self._mark_ranges_checked(batch)

    def _mark_checked(self, collated: CollatedBatch, batch: Batch) -> None:
        """Records which rules are checked. A batch on the fast path is like an earlier one that was recorded."""
        reporter = self._reporter
        reporter.report._accounts.examined_batches = True
        reporter.checked(Batch, Alias, BuildFailure, *(_ROW_FACTS if collated.saw_rows else ()))
        if next(iter(batch.columns)).startswith(PARTS):
            reporter.skip(
                "the batch is not a dict, so it is unknown which tensor holds the labels", Batch, Alias, Supervision
            )
        if not collated.saw_rows and reporter.split == "train" and not self._monitors.batches:
            reporter.skip(
                "the loader's batches could not be matched to the dataset rows that they were built from", *_ROW_FACTS
            )
        if reporter.live:  # Each exception of a pass is diagnosed.
            reporter.checked(FailedPass, LoadFailure, OutOfMemory)
        else:
            reporter.leave_to_run("native kernels run only in training", LoadFailure)
        self._mark_ranges_checked(batch)

    def _mark_ranges_checked(self, batch: Batch) -> None:
        self._reporter.checked(*(_RANGE_RULES[kind] for kind in self._run.bounds.limited(batch)))

    def _judge(self, collated: CollatedBatch, batch: Batch, *, will_pass: bool) -> None:
        reporter = self._reporter
        self._mark_checked(collated, batch)
        batch.shortens_logits = isinstance(collated.inputs, Mapping) and "logits_to_keep" in collated.inputs
        reporter.add(faults := reporter.rules.judge(batch, reporter.setup))
        candidates = self._run.bounds.candidates(batch) if reporter.wants(IndexOutOfRange) else []
        new = self.plans.is_new() and reporter.wants(IndexOutOfRange, AcceptedBatch, *_TRACE_FACTS)
        beyond = reporter.wants(IndexOutOfRange) and self._run.bounds.met.are_exceeded(batch)
        if label := self._run.bounds.certain(candidates):
            reporter.emit(label)
        elif not (candidates or new or beyond):
            if not faults:
                self.plans.approve(batch, self._run.bounds)
        elif self._run.traceable and will_pass and not ((candidates or beyond) and self.has_compiled_parts):
            collated.candidates = candidates
        else:
            step = opening_step(self._run.trainer) if reporter.split == "train" and not reporter.live else Subject.loss
            traced = self.trace_in_dry_run(collated.inputs, batch, candidates, step)
            if traced.unavailable is not None and step is not Subject.loss:
                traced = self.trace_in_dry_run(collated.inputs, batch, candidates)
            # In a live run, the real step is left to raise, which proves the fault. A bad index must not get that far.
            late = [fact for fact in traced.of_exception if not reporter.live or isinstance(fact, IndexOutOfRange)]
            for fact in traced.facts + late:
                reporter.emit(fact)
            if traced.unavailable is not None:
                reporter.skip(traced.unavailable, *_TRACE_FACTS)
                self._run.bounds.met.learn(batch, ())
            elif traced.exception is None:
                self.learn(traced.reshapes, traced.attending, batch)
            self.last_trace = None if reporter.live else traced
