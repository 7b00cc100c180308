"""The guard of one model, for any training loop. It follows each step from its batches to its update.

A step is `check_batches`, then `begin`, `end_forward` and `backward` for each batch, then `before_update`.
`ForwardTracer` observes the forward passes, and `StepVotes` communicates with the other ranks. To keep a usual step
cheap, the guard tests their attributes, and calls them only when they have work to do.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

import torch
from torch import nn

from trainguard.batches.collate import CollatedBatch
from trainguard.checks.monitor import Evaluation, Run
from trainguard.compat import models
from trainguard.core.facts.batch import Batch
from trainguard.core.facts.forward import FailedPass
from trainguard.core.facts.setup import Setup
from trainguard.core.findings import TrainGuardError
from trainguard.distributed.consistency import ConsistencyVote
from trainguard.distributed.group import TRAINING, Ranks
from trainguard.distributed.sync import RankSync
from trainguard.engine.reporter import Reporter
from trainguard.inspection.missing_hooks import HookCheck
from trainguard.inspection.setup import TrainingObjects
from trainguard.probes.model_dry_run import ModelDryRun
from trainguard.runtime import lost_device
from trainguard.runtime.batch_checks import NO_BATCH, BatchChecker
from trainguard.runtime.diagnose import diagnose
from trainguard.runtime.failed_step import FailedStep
from trainguard.runtime.forward_tracer import ForwardTracer
from trainguard.runtime.monitor_set import MonitorSet
from trainguard.runtime.step_votes import StepVotes
from trainguard.tracing.bounds import IndexBounds

Method = Callable[..., Any]


class Guard:
    def __init__(self, reporter: Reporter, ranks: Ranks, objects: TrainingObjects) -> None:
        self.reporter, self.sync = reporter, RankSync(reporter, ranks)
        self._several_ranks = ranks.size > 1
        self._hook_check = HookCheck(reporter, objects, several_ranks=self._several_ranks)
        self._hook_check.report()
        consistency = ConsistencyVote(reporter, self.sync) if self._several_ranks else None
        dry_run = ModelDryRun(objects.model if objects.trainer is None else objects.trainer.model, objects.trainer)
        self.run = Run(
            **vars(objects),
            bounds=IndexBounds(reporter.setup),
            dry_run=dry_run,
            sync=self.sync,
            consistency=consistency,
        )
        self.monitors = MonitorSet(reporter)
        self._votes = StepVotes(self.sync, consistency)
        self.tracer = ForwardTracer(reporter, self.run, self._votes)
        self.checker = BatchChecker(reporter, self.run, self.monitors, self.tracer.attention)
        self._checked: dict[int, CollatedBatch] = {}
        """The batches that have been checked and have not begun their pass, by the `id` of their inputs."""
        self.batch = NO_BATCH
        """The batch of the latest forward pass, until the next update."""
        self.batch_split: str | None = "train"
        self._implied_evaluation: Evaluation | None = None
        """A hand-written loop need not announce an evaluation. It then lasts until the next training batch or pause."""
        self.in_step = False
        self.failed_step: FailedStep | None = None
        """The latest pass that raised, until the next update."""
        self._recent_rows: deque[tuple[int, ...]] = deque(maxlen=lost_device.MAX_RECENT_BATCHES)
        """The rows of each batch since the last update. In an evaluation, those of the last two batches."""
        self.receive_step: Callable[[], Any] = tuple
        """Lets `UsualSteps` hand over a step that the guard has not seen yet."""
        reporter.on_lost_device = self._on_lost_device

    @classmethod
    def create(
        cls, reporter: Reporter, objects: TrainingObjects, read_setup: Callable[[], Setup], occasion: str = TRAINING
    ) -> "Guard | None":
        """None after an internal error, which is added to the report and announced to the other ranks."""
        ranks = Ranks(alone=objects.accelerator.num_processes == 1)
        reporter.rank = ranks.rank if ranks.size > 1 else None
        with reporter.catch_internal("batch"):
            reporter.set_job(read_setup())
            guard = cls(reporter, ranks, objects)
            reporter.emit(reporter.setup)
            return guard
        with reporter.catch_internal("ranks"):
            ranks.join(occasion, failed=True)
            ranks.stop_joining()
        reporter.close(ended=False)
        return None

    def open(self, model: nn.Module, occasion: str = TRAINING, moment: int = 0) -> None:
        """A loop begins. `model` is the one that the loop calls, with all its wrappers."""
        with self.reporter.catch_internal("ranks"):
            self.sync.open(occasion, moment)
        with self.reporter.catch_internal("batch"):
            self.tracer.install(model, self._on_contract_fact)

    def close(self, *, ended: bool) -> None:
        self.tracer.uninstall()
        self._checked.clear()
        with self.reporter.catch_internal("all"):
            self._hook_check.report()
        self.sync.close(ended=ended)

    def release(self) -> Callable[[], Any]:
        """After the last `close`: breaks the reference cycles that hold the model. Returns a weak reference to it."""
        with self.reporter.catch_internal("layout"):
            self.tracer.attention.release()
        self.reporter.on_lost_device = str
        return weakref.ref(self.run)

    @contextmanager
    def suspend_step(self) -> Iterator[None]:
        """For batches that run in the middle of a step, possibly on this rank only. The step resumes afterwards."""
        self.receive_step()
        outer, self._checked = (self._checked, self.in_step), {}
        try:
            with self._votes.suspended():
                yield
        finally:
            self._checked, self.in_step = outer

    def check_batches(
        self,
        batches: list[CollatedBatch],
        *,
        vote: bool = True,
        same_step: bool = False,
        before_vote: Callable[[bool], Any] | None = None,
    ) -> Any:
        """Checks the batches of a new step, or more for the `same_step`. With `vote`, all ranks must call it.

        `before_vote` is called with whether this rank's batches are valid, and its result is returned.
        """
        reporter, votes, failure, traced, first = self.reporter, self._votes, None, False, None
        if not same_step:
            if votes.sync_is_pending:  # The last pass raised an exception that the loop caught.
                votes.run_pending_sync()
            self._checked, votes.remaining_syncs, self.sync.reduced_flags = {}, 0, None
        for collated in batches:
            failure = failure or collated.error
            self._checked[id(collated.inputs)] = collated
            try:
                batch = self.checker.check(collated)
                traced, first = traced or collated.candidates is not None, first or batch
            except Exception as error:
                reporter.failed(error, "batch")
        result = before_vote and before_vote(failure is None and not reporter.pending.fatal)
        if self._several_ranks and vote:
            votes.vote_on_batches(batches, first, failure, traced=traced)
        elif reporter.pending.fatal or (reporter.pending.new and not self._several_ranks):
            self.sync.raise_without_sync(failure)
        if failure is not None:
            raise failure
        if monotonic() >= reporter.saver.due:
            reporter.save_progress()
        return result

    def run_step(
        self, check: Callable[[Any], None], step: Method, /, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Wraps a Trainer's `training_step` or `prediction_step`. `check` is called for inputs that are unchecked."""
        if self.in_step:
            return step(model, inputs, *args, **kwargs)
        if id(inputs) not in self._checked:
            check(inputs)
        self.begin(inputs)
        try:
            result = step(model, inputs, *args, **kwargs)
        except BaseException as error:
            self.fail(error)
            raise
        self.in_step = False
        if self.tracer.current is not None:
            self.end_forward()
        return result

    def expect(self, collated: CollatedBatch) -> None:
        """The batch of a new step has been checked by `UsualSteps`."""
        self._checked = {id(collated.inputs): collated}

    def begin(self, inputs: Any) -> None:
        """The batch is about to go through the model and the loss."""
        self.in_step = True
        if self._votes.remaining_syncs:
            self._votes.schedule_sync()
        if (collated := self._checked.pop(id(inputs), None)) is None:
            return
        try:
            tracer, batch, split = self.tracer, collated.batch or NO_BATCH, self.reporter.split
            tracer.current, tracer.attention.active = collated, True
            # Without its hooks, compiled code would be compiled again.
            if tracer.attention.is_installed and not (batch.sampled or self.checker.has_compiled_parts):
                tracer.attention.remove()
            if self.batch_split != split:
                self._recent_rows.clear()
                self.monitors.end_evaluation(self._implied_evaluation)
            elif split != "train" and len(self._recent_rows) > 1:
                self._recent_rows.popleft()
            self.batch, self.batch_split = batch, split
            self._recent_rows.append(batch.rows)
            if tracer.cloner is not None:
                tracer.cloner.begin(inputs, batch.rows)
            if split != "train":
                self._send_evaluation_batch(batch)
            elif self.monitors.hooks["forward"]:
                self.monitors.send("forward", batch)
            if collated.candidates is not None:
                tracer.start_trace()
        except Exception as error:
            self.reporter.failed(error, "batch")

    def end_forward(self) -> None:
        """The loss has been computed, and not used yet."""
        reporter, tracer = self.reporter, self.tracer
        if (collated := tracer.current) is not None:
            tracer.current, tracer.attention.active = None, False
            try:
                if tracer.trace is not None:
                    tracer.finish_trace(collated, self.checker)
                elif tracer.cloner is not None:
                    tracer.cloner.end()
            except Exception as error:
                reporter.failed(error, "batch")
        if self._votes.sync_is_pending:
            self._votes.run_pending_sync()
        elif collated is not None and (reporter.pending.fatal or (reporter.pending.new and not self._several_ranks)):
            self.sync.raise_without_sync()

    def end_model_call(self) -> None:
        """The model has returned, and the loop computes the loss. A trace follows that, until `end_forward`."""
        if self.tracer.trace is None or self.reporter.pending.fatal:
            self.end_forward()
        elif self._votes.sync_is_pending:  # The ranks without a trace vote now.
            self._votes.run_pending_sync()

    def abort(self) -> None:
        """Ends the current pass without drawing a conclusion from it, as it may not have finished."""
        self.in_step = False
        self.tracer.abort()

    def backward(self, original: Method, loss: Any, **kwargs: Any) -> Any:
        """Wraps `accelerator.backward`."""
        if not self.in_step:
            if self._votes.sync_is_pending:
                self._votes.run_pending_sync()
            return original(loss, **kwargs)
        self.end_forward()
        self.monitors.send("loss", loss, self.batch)
        if self.reporter.pending.fatal:
            self.sync.raise_without_sync()  # After the all-reduce, the other ranks could update without this one.
        if not self.monitors.hooks["after_backward"]:
            return original(loss, **kwargs)
        result = original(loss, **kwargs)
        self.monitors.send("after_backward")
        return result

    def before_update(self) -> None:
        """The last point at which an exception leaves the weights unchanged."""
        self.monitors.send("before_update")
        if self.run.dry_run.device_is_lost:
            self.sync.raise_without_sync()
        self.batch, self.failed_step = NO_BATCH, None  # The guard must not keep the batch's tensors alive.
        self._recent_rows.clear()
        if self._several_ranks:
            self.sync.vote_before_update()  # The monitor that usually casts this vote may be off on this rank.
            self.sync.look_for_unguarded()
        if self.reporter.pending.fatal or (self.reporter.pending.new and not self._several_ranks):
            self.sync.raise_without_sync()

    def fail(self, error: BaseException) -> None:
        """The step raised. Raises the diagnosis if there is one. Otherwise the caller re-raises the exception."""
        collated, trace, had_batch = self.tracer.current, self.tracer.trace, self.in_step
        self.abort()
        if trace is not None:
            self.checker.plans.start_over()
        if isinstance(error, Exception) and self.has_lost_device(error):
            self.sync.raise_without_sync(error)
        elif not diagnose(error, self.reporter, self.sync, self.checker, collated, trace) and had_batch:
            with self.reporter.catch_internal("batch"):
                self.failed_step = FailedStep.of(error, self.batch, self.reporter, self.run.trainer)

    def has_lost_device(self, error: BaseException | None) -> bool:
        """After an exception (None if it is unknown): whether a kernel has made the device unusable. Reports that."""
        dry_run = self.run.dry_run
        if not (
            dry_run.device_is_lost
            or isinstance(error, TrainGuardError)
            or (error is not None and models.is_out_of_memory(error))
        ):
            with self.reporter.catch_internal("batch"):
                if fault := lost_device.device_fault(error, dry_run.model):
                    self._on_lost_device(fault)
        return dry_run.device_is_lost

    def _send_evaluation_batch(self, batch: Batch) -> None:
        monitors, may_train = self.monitors, torch.is_grad_enabled() and self.run.model.training
        if monitors.evaluation is None and self.run.trainer is None and not may_train:
            self._implied_evaluation = Evaluation()
            monitors.begin_evaluation(self._implied_evaluation)
        if monitors.evaluation is not None and monitors.hooks["evaluation_batch"]:
            monitors.send_rare("evaluation_batch", batch)

    def _on_lost_device(self, fault: str) -> None:
        if self.run.dry_run.device_is_lost:
            return
        self.receive_step()
        self.run.dry_run.device_is_lost, self.failed_step = True, None
        self.abort()
        self.monitors.stop()
        with self.reporter.catch_internal(FailedPass):
            lost_device.explain(fault, self.reporter, self.run, self.batch, self._recent_rows)

    def _on_contract_fact(self, fact: Any) -> bool:
        """Whether the `layout` contract should raise for this fact. If it does, `fail` receives its findings."""
        if not (raises := not self.in_step or self.reporter.would_stop(fact)):
            self.reporter.emit(fact)
        return raises
