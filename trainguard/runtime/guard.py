"""The guard of one model, whatever loop trains it. It follows each step from its batches to its update.

A step is `check_batches`, then `begin`, `end_forward` and `backward` for each batch, then `before_update`.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from time import monotonic
from typing import Any

from torch import nn
from torch.jit import ScriptModule

from trainguard.batches.collate import CollatedBatch
from trainguard.batches.input_cloner import InputCloner
from trainguard.checks.layout.readers.attention import AttentionWatch
from trainguard.checks.monitor import Run
from trainguard.compat import models
from trainguard.core.facts.batch import Batch
from trainguard.core.facts.forward import FailedPass, IllegalView
from trainguard.core.facts.setup import Setup
from trainguard.core.findings import TrainGuardError
from trainguard.distributed.consistency import ConsistencyVote
from trainguard.distributed.group import TRAINING, Ranks
from trainguard.distributed.sync import RankSync
from trainguard.engine.reporter import Reporter
from trainguard.inspection.missing_hooks import HookCheck
from trainguard.inspection.setup import TrainingObjects, module_paths
from trainguard.layout._listener import listening
from trainguard.probes.model_dry_run import ModelDryRun
from trainguard.runtime import lost_device
from trainguard.runtime.batch_checks import NO_BATCH, BatchChecker
from trainguard.runtime.diagnose import diagnose
from trainguard.runtime.failed_step import FailedStep
from trainguard.runtime.monitor_set import MonitorSet
from trainguard.tracing.bounds import IndexBounds
from trainguard.tracing.forward import ForwardTrace

_Work = Callable[[bool], Any] | None
_UNTRACEABLE = "the model is compiled or replicated in threads, so each new batch layout is verified once, eagerly"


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
        self._attention = AttentionWatch(dry_run.model, reporter.report.coverage, self._start_trace)
        self.checker = BatchChecker(reporter, self.run, self.monitors, self._attention)
        custom_loss = reporter.setup.custom_loss
        self._cloner = InputCloner(custom_loss, reporter.emit) if custom_loss else None
        self._installed = ExitStack()
        self.checked: dict[int, CollatedBatch] = {}
        self._trace: ForwardTrace | None = None
        self._on_device = False
        self._votes_after_forward = 0
        """Some rank traces this step's batches, so all vote again after each of its forward passes."""
        self._owes_vote = False
        """One of those is due for the pass that has begun, however that ends."""
        self.batch = NO_BATCH
        """The one whose step is under way."""
        self.batch_split: str | None = "train"
        self.in_forward: CollatedBatch | None = None
        self.in_step = False
        self.failed_step: FailedStep | None = None
        """The latest pass that raised, until the next update."""
        self._passes: deque[tuple[int, ...]] = deque(maxlen=lost_device.MOST_PASSES)
        """The rows of the batches since the last update. In an evaluation, those of the last two."""
        reporter.on_lost_device = self._lose_device

    @classmethod
    def create(
        cls, reporter: Reporter, objects: TrainingObjects, read_setup: Callable[[], Setup], occasion: str = TRAINING
    ) -> "Guard | None":
        """None after a bug of trainguard's own, which is then in the report, and which the other ranks are told of."""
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
        """A loop begins. The model is given as the loop calls it, with all its wrappers."""
        with self.reporter.catch_internal("ranks"):
            self.sync.open(occasion, moment)
        with self.reporter.catch_internal("batch"):
            self._install(model)

    def close(self, *, ended: bool) -> None:
        self._installed.close()
        self._attention.remove()
        self.checked.clear()
        with self.reporter.catch_internal("all"):
            self._hook_check.report()
        self.sync.close(ended=ended)

    def release(self) -> Callable[[], Any]:
        """After the last `close`. Breaks the cycles that would keep the model alive, and returns a way to tell."""
        self._attention.release()
        self.reporter.on_lost_device = str
        return weakref.ref(self.run)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Other batches pass in the middle of a step, perhaps on this rank alone. The step's votes wait meanwhile."""
        step = self.checked, self._votes_after_forward, self._owes_vote, self.sync.reduced_flags
        self.checked, self._votes_after_forward, self._owes_vote, self.sync.reduced_flags = {}, 0, False, None
        try:
            yield
        finally:
            self.checked, self._votes_after_forward, self._owes_vote, self.sync.reduced_flags = step

    def _install(self, model: nn.Module) -> None:
        self._on_device = not self.run.dry_run.on_host
        self._installed.enter_context(listening(self._on_contract_fact))
        self.run.traceable = not (models.is_compiled(model) or models.uses_data_parallel(model))
        if not self.run.traceable:
            self.reporter.skip(_UNTRACEABLE, IllegalView)
        elif self.reporter.wants(IllegalView) and not self.reporter.setup.generates:  # Each token is a pass there.
            self._attention.install()
        if self._cloner is not None:
            # Loss code may call the model that it is given or the one inside it; a compiled one has no eager inside.
            for module in {model, models.unwrapped(model)} if self.run.traceable else {model}:
                if not isinstance(module, ScriptModule):  # It takes no hooks.
                    self._cloner.hook(module, self._installed)

    def check_batches(
        self, batches: list[CollatedBatch], *, vote: bool = True, further: bool = False, before_vote: _Work = None
    ) -> Any:
        """Judge the batches of one step, or `further` ones for the same step. With `vote`, all ranks must call it.

        `before_vote` is told whether this rank's batches are sound, and its result is returned.
        """
        reporter, failure, traced, first = self.reporter, None, False, None
        if not further:
            if self._owes_vote:  # The last pass ended in an exception that the loop caught.
                self._pay_vote()
            self.checked, self._votes_after_forward, self.sync.reduced_flags = {}, 0, None
        for collated in batches:
            failure = failure or collated.error
            self.checked[id(collated.inputs)] = collated
            try:
                batch = self.checker.check(collated)
                traced, first = traced or collated.candidates is not None, first or batch
            except Exception as error:
                reporter.failed(error, "batch")
        result = before_vote and before_vote(failure is None and not reporter.pending.fatal)
        if self._several_ranks and vote:
            self._vote_on_step(batches, first, failure, traced=traced)
        elif reporter.pending.fatal or (reporter.pending.new and not self._several_ranks):
            self.sync.raise_without_sync(failure)
        if failure is not None:
            raise failure
        if monotonic() >= reporter.saver.due:
            reporter.save_progress()
        return result

    def begin(self, inputs: Any) -> None:
        """The batch is about to go through the model and the loss."""
        self.in_step = True
        if self._votes_after_forward and not self._owes_vote:
            self._votes_after_forward, self._owes_vote = self._votes_after_forward - 1, True
        if (checked := self.checked.pop(id(inputs), None)) is None:
            return
        try:
            batch = checked.batch or NO_BATCH
            self.in_forward, self.batch, self._attention.active = checked, batch, True
            if self.batch_split != self.reporter.split:
                self._passes.clear()
            elif self.batch_split != "train" and len(self._passes) > 1:
                self._passes.popleft()
            self.batch_split = self.reporter.split
            self._passes.append(batch.rows)
            if self._cloner is not None:
                self._cloner.begin(inputs, batch.rows)
            if self.monitors.hooks["forward"] and self.reporter.split == "train":
                self.monitors.send("forward", batch)
            if checked.candidates is not None:
                self._start_trace()
        except Exception as error:
            self.reporter.failed(error, "batch")

    def end_forward(self) -> None:
        """The loss is computed, and nothing has been done with it yet."""
        if self.in_forward is None:
            self._pay_vote()
            return
        reporter, trace = self.reporter, self._trace
        self.in_forward, self._trace, self._attention.active = None, None, False
        try:
            if trace is not None:
                trace.stop()
            if self._cloner is not None:
                self._cloner.end()
            if trace is not None:
                trace.conclude()
                self.checker.learn(trace.views.reshapes, trace.views.attending, self.batch)
                self.checker.has_compiled_parts |= trace.mode.met_compiled_code
                self.checker.plans.forget()
        except Exception as error:
            reporter.failed(error, "batch")
        if self._owes_vote:
            self._pay_vote()
        elif reporter.pending.fatal or (reporter.pending.new and not self._several_ranks):
            self.sync.raise_without_sync()

    def abort(self) -> None:
        """The pass ended in a way that cannot be seen, so nothing is concluded from it."""
        if self._trace is not None:
            self._trace.stop()
        self.in_step, self.in_forward, self._trace, self._attention.active = False, None, None, False
        if self._cloner is not None:
            self._cloner.end(report=False)

    def backward(self, original: Callable[..., Any], loss: Any, **kwargs: Any) -> Any:
        """Stands in for the accelerator's `backward`."""
        if not self.in_step:
            self._pay_vote()
            return original(loss, **kwargs)
        self.end_forward()
        self.monitors.send("loss", loss, self.batch)
        if self.reporter.pending.fatal:
            self.sync.raise_without_sync()  # After the reduction, the other ranks could update without this one.
        if not self.monitors.hooks["after_backward"]:
            return original(loss, **kwargs)
        result = original(loss, **kwargs)
        self.monitors.send("after_backward")
        return result

    def before_update(self) -> None:
        """The last moment at which raising keeps the weights as they are."""
        self.monitors.send("before_update")
        if self.run.dry_run.device_is_lost:
            self.sync.raise_without_sync()
        self.batch, self.failed_step = NO_BATCH, None  # The run itself decides how long its tensors live.
        self._passes.clear()
        if self._several_ranks:
            self.sync.vote_before_update()  # The monitor that votes there may be off on this rank.
            self.sync.look_for_unguarded()
        if self.reporter.pending.fatal or (self.reporter.pending.new and not self._several_ranks):
            self.sync.raise_without_sync()

    def fail(self, error: BaseException) -> None:
        """The step raised. Raises the diagnosis if there is one, and else leaves the exception to the caller."""
        checked, trace, had_batch = self.in_forward, self._trace, self.in_step
        self.abort()
        if trace is not None:
            self.checker.plans.start_over()
        if isinstance(error, Exception) and self.has_lost_device(error):
            self.sync.raise_without_sync(error)
        elif not diagnose(error, self.reporter, self.sync, self.checker, checked, trace) and had_batch:
            with self.reporter.catch_internal("batch"):
                self.failed_step = FailedStep.of(error, self.batch, self.reporter, self.run.trainer)

    def has_lost_device(self, error: BaseException | None) -> bool:
        """After an exception, which may be unknown. If a kernel has ended the device's context, that is reported."""
        dry_run = self.run.dry_run
        if not (
            dry_run.device_is_lost
            or isinstance(error, TrainGuardError)
            or (error is not None and models.is_out_of_memory(error))
        ):
            with self.reporter.catch_internal("batch"):
                if fault := lost_device.device_fault(error, dry_run.model):
                    self._lose_device(fault)
        return dry_run.device_is_lost

    def _lose_device(self, fault: str) -> None:
        if self.run.dry_run.device_is_lost:
            return
        self.run.dry_run.device_is_lost, self.failed_step = True, None
        self.abort()
        self.monitors.stop()
        with self.reporter.catch_internal(FailedPass):
            lost_device.explain(fault, self.reporter, self.run, self.batch, self._passes)

    def _vote_on_step(
        self, batches: list[CollatedBatch], first: Batch | None, failure: BaseException | None, *, traced: bool
    ) -> None:
        sync, consistency = self.sync, self.run.consistency
        if consistency is None or not sync.may_vote():
            sync.share(failure)
            return
        with sync.communicating():
            sync.local_flags.traced = traced
            sync.local_flags.shared_rows = any(collated.shared_rows is not None for collated in batches)
            consistency.act_on(sync.vote_on_step(consistency.digests(first), failure))
            if sync.reduced_flags is not None and sync.reduced_flags.traced:
                self._votes_after_forward = len(batches)
                if sync.reduced_flags.shared_rows:
                    self._learn_rows(batches)

    def _pay_vote(self) -> None:
        if self._owes_vote:
            self._owes_vote = False
            self.sync.sync_and_raise()

    def _learn_rows(self, batches: list[CollatedBatch]) -> None:
        """Where rank 0 loads for all, only it knows the rows that a finding would name."""
        size = self.sync.ranks.size
        own = self.sync.scatter([[collated.rows_of(rank, size) for collated in batches] for rank in range(size)])
        for collated, rows in zip(batches, own, strict=True):
            if collated.batch is not None:
                collated.batch.rows = rows

    def _on_contract_fact(self, fact: Any) -> bool:
        """Whether a `layout` contract is to raise for its fact. If it does, the findings arrive through `fail`."""
        if not (raises := not self.in_step or self.reporter.would_stop(fact)):
            self.reporter.emit(fact)
        return raises

    def _start_trace(self) -> None:
        if self._trace is None and (checked := self.in_forward) is not None:
            paths, candidates = module_paths(self.run.dry_run.model), checked.candidates or []
            self._trace = ForwardTrace(
                self.run.bounds, paths, self.batch, candidates, self._stop_if_fatal, on_device=self._on_device
            )
            self._trace.follow(checked.inputs)
            self._trace.start()

    def _stop_if_fatal(self, fact: Any) -> bool:
        self.reporter.emit(fact)
        if self.reporter.pending.fatal and self._trace is not None and not self._owes_vote:
            self.sync.raise_without_sync()
        return bool(self.reporter.pending.fatal)
