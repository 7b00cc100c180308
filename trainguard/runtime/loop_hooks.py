"""Connects a `Guard` to a hand-written loop: its batches, its calls of the model, `backward` and `optimizer.step`."""

import os
import sys
import threading
from collections import Counter
from contextlib import AbstractContextManager, ExitStack
from functools import partial, wraps
from itertools import count
from pathlib import Path
from typing import Any

import torch

from trainguard.batches.collate import CollatedBatch
from trainguard.batches.loader_tap import LoaderTap
from trainguard.checks.monitor import ModelCall
from trainguard.compat import accelerate_
from trainguard.compat.models import named_arguments
from trainguard.compat.no_accelerator import NoAccelerator
from trainguard.compat.patcher import Patcher
from trainguard.compat.torch_ import loop_patches
from trainguard.compat.torch_.graph import backward_number, may_reach_weights
from trainguard.compat.torch_.scaling import LossScaling
from trainguard.core.facts.setup import Setup
from trainguard.core.findings import Report, TrainGuardError
from trainguard.core.settings import Settings
from trainguard.engine.closing_line import closing_line
from trainguard.engine.log import log_finding, logger
from trainguard.engine.report_files import ReportFiles
from trainguard.engine.reporter import Reporter
from trainguard.inspection.setup import TrainingObjects, find_tokenizer, read_loop_setup
from trainguard.inspection.source import caller
from trainguard.runtime import loop_guards
from trainguard.runtime.guard import Guard, Method
from trainguard.runtime.prepared import used_by

_INSPECTED_CALLS = 2
"""How many of the first calls of the model the monitors see, in training and again in evaluation."""


class LoopHooks:
    def __init__(self, guard: Guard) -> None:
        self.guard, self.updates, self.backward_passes = guard, 0, 0
        self.is_open = False
        self.training_unfinished = False
        """The latest training pass was interrupted. A later evaluation does not make the run complete."""
        self._installed = ExitStack()
        self._calls: Counter[str | None] = Counter()
        self._in_backward = self._step_has_closure = False
        self._passes_at_update = 0
        self._scaling: LossScaling | None = None
        """Present while a loop without an accelerator is open."""
        self._owner = os.getpid(), threading.get_ident()
        self._earlier_uncaught = id(getattr(sys, "last_value", None))

    @classmethod
    def create(
        cls, run: TrainingObjects, loader: Any, settings: Settings, report: Report, occasion: str
    ) -> "LoopHooks | None":
        """None after an internal error."""
        files, project = None, run.accelerator.project_dir
        if run.accelerator.is_main_process:
            files = ReportFiles(Path(project) if project else None, settings.report_dir)
            files.begin("training", stops_on_error=settings.on_error == "raise")
        reporter = Reporter(settings, report, live=True, files=files)
        reporter.saver.may_continue = loop_guards.is_under_run

        def read_setup() -> Setup:
            if run.processor is None:
                run.processor = used_by([loader], run.model)
            return read_loop_setup(run, find_tokenizer(run.processor), loader, caller() or "the training loop")

        guard = Guard.create(reporter, run, read_setup, occasion)
        if files is not None:
            logger.info("trainguard %s", "is watching this loop" if guard else closing_line(files, can_verify=False))
        return None if guard is None else cls(guard)

    def open(self, occasion: str) -> None:
        """Installs the hooks, unless they are installed."""
        if self.is_open:
            return
        run, self.is_open = self.guard.run, True
        self.guard.open(run.model, occasion, self.updates)
        patcher, self._owner = self._installed.enter_context(Patcher()), (os.getpid(), threading.get_ident())
        if isinstance(run.accelerator, NoAccelerator):
            self._scaling = LossScaling(patcher, partial(setattr, run.accelerator, "scaler"), self._scaler_step)
        else:
            accelerate_.wrap_backward(patcher, run.accelerator, self._backward)
        loop_patches.wrap_tensor_backward(patcher, self._tensor_backward)
        loop_patches.hook_optimizer_step(self._installed, run.optimizer, self._before_step, self._after_step)

    def begin_epoch(self, loader: Any) -> None:
        if not (monitors := self.guard.monitors).attached:
            if loader is not None:
                self.guard.run.loaders["train"] = loader
            monitors.attach(self.guard.run)
            monitors.send_rare("start")
        monitors.send_epoch()

    def begin_batch(self, collated: CollatedBatch, *, trains: bool, vote: bool, same_step: bool = False) -> None:
        """Advances the step and the split, checks the batch, and begins its forward pass."""
        guard = self.guard
        guard.reporter.step, guard.reporter.split = (
            (self.updates + 1, "train") if trains else (self.updates or None, "eval")
        )
        guard.check_batches([collated], vote=vote, same_step=same_step)
        guard.begin(collated.inputs)

    def keeping_step(self) -> AbstractContextManager[None]:
        """After the block, the step and the split are restored."""
        return self.guard.reporter.at(self.guard.reporter.step, self.guard.reporter.split)

    def close(self, *, completed: bool) -> None:
        """Removes the hooks. The loop may open them again for its next epoch."""
        ended = completed and not self.training_unfinished
        self._installed.close()
        self.is_open, self._scaling, self.guard.run.interrupted = False, None, not ended
        self.guard.monitors.send_last("pause")
        self.guard.close(ended=ended)

    def conclude(self, error: BaseException | None = None) -> None:
        """The loop will not run again. There is nothing left to stop, so no finding raises."""
        if os.getpid() != self._owner[0]:
            return
        reporter, uncaught = self.guard.reporter, getattr(sys, "last_value", None)
        if error is None and id(uncaught) != self._earlier_uncaught and not hasattr(sys, "ps1"):
            error = uncaught  # Python sets it when it prints an uncaught exception, which also happens at a prompt.
        reporter.pending.raises = reporter.saver.may_continue = False
        with reporter.at(None, None):
            if error is not None or reporter.saver.is_open:
                reporter.close(ended=False, cause=error)
            elif reporter.report.verdict == "pass":
                self.guard.monitors.send_last("end")
                reporter.flush()
                reporter.close(ended=True)
            if reporter.saver.files is not None:
                logger.info("trainguard %s", closing_line(reporter.saver.files, can_verify=False))
            self.guard.monitors.close()
        self.guard.release()

    def is_in_the_loop(self) -> bool:
        """False in a dry run, a loader's worker, another thread, and a recomputation for gradient checkpointing."""
        return (os.getpid(), threading.get_ident()) == self._owner and backward_number() < 0

    def call_model(self, call: Method, /, *args: Any, **kwargs: Any) -> Any:
        guard = self.guard
        if (collated := guard.tracer.current) is None or torch.compiler.is_compiling():
            return call(*args, **kwargs)
        if guard.monitors.hooks["evaluation"] and guard.reporter.split == "eval" and self.is_in_the_loop():
            guard.monitors.send("evaluation")
        inputs, output = collated.inputs, self._diagnosing(call, *args, **kwargs)
        if self._calls[split := guard.reporter.split] < _INSPECTED_CALLS and self.is_in_the_loop():
            self._calls[split] += 1
            with guard.reporter.catch_internal("batch"):
                guard.monitors.send("called", ModelCall(inputs, named_arguments(guard.run.model, args, kwargs), output))
        return output

    def report_failed_step(self, tap: LoaderTap) -> None:
        """The exception has already left the guard and cannot be replaced, so the finding is logged."""
        guard = self.guard
        if not guard.has_lost_device(None):
            if (step := guard.failed_step) is None:
                return
            step.build = tap.builder()
            step.report(guard.reporter, guard.run.dry_run)
        try:
            guard.sync.raise_without_sync()
        except TrainGuardError as error:
            for finding in error.findings if guard.sync.ranks.size == 1 else ():
                log_finding(finding)

    def _diagnosing(self, call: Method, /, *args: Any, **kwargs: Any) -> Any:
        """A loader's iterator never receives an exception of the loop's body, so it is caught where it is raised."""
        try:
            return call(*args, **kwargs)
        except Exception as error:
            self.guard.fail(error)
            raise

    def _backward(self, original: Method, loss: Any, *args: Any, **kwargs: Any) -> Any:
        guard = self.guard
        guard.in_step = self._in_backward = True  # The loop may have caught an exception and tried again.
        self.backward_passes += 1
        try:
            return self._diagnosing(guard.backward, lambda loss: original(loss, *args, **kwargs), loss)
        finally:
            self._in_backward = False

    def _tensor_backward(self, original: Method, loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """The loop calls `loss.backward()` directly. A call with arguments may not be for an update, and is ignored."""
        guard = self.guard
        is_plain = not (args or kwargs.keys() - {"retain_graph"}) and guard.reporter.split == "train"
        if self._in_backward or not (is_plain and guard.in_step and self.is_in_the_loop()):
            return original(loss, *args, **kwargs)
        if not may_reach_weights(loss, ()):  # As in gradient caching, where the model's backward pass comes later.
            return original(loss, *args, **kwargs)
        if self._scaling is not None:
            unscaled = loss
            with guard.reporter.catch_internal("update"):
                unscaled = self._scaling.unscaled(loss)
            return self._backward(lambda _: original(loss, **kwargs), unscaled)
        # In `accelerator.backward(model(...).loss)`, the method may be looked up before the guard has wrapped it.
        if not str(sys._getframe(2).f_globals.get("__name__")).startswith("accelerate."):
            guard.monitors.send("bare_backward")
        return self._backward(original, loss, **kwargs)

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`args` begins with the optimizer. Returns new arguments if the gradients are yet to come from a closure."""
        guard = self.guard
        closure = args[1] if len(args) == 2 else kwargs.get("closure")
        updates = guard.run.accelerator.sync_gradients
        self._step_has_closure = updates and callable(closure) and self.backward_passes == self._passes_at_update
        if self._step_has_closure:
            checked = self._checking_gradients(closure)
            return ((args[0], checked), kwargs) if len(args) == 2 else (args, kwargs | {"closure": checked})
        guard.end_forward()
        if updates:
            guard.before_update()
        return None

    def _after_step(self, *hook_arguments: Any) -> None:
        guard = self.guard
        if self._step_has_closure:
            guard.in_step = True
        if guard.run.accelerator.sync_gradients:
            guard.monitors.send("after_update")
            self.updates, self._passes_at_update = self.updates + 1, self.backward_passes

    def _checking_gradients(self, closure: Any) -> Method:
        """The closure's first call computes the step's gradients. Further calls, as in L-BFGS, are not checked."""
        guard, calls = self.guard, count()

        @wraps(closure)
        def checked(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            if not next(calls):
                guard.end_forward()
                guard.before_update()
                guard.in_step = False
            return loss

        return checked

    def _scaler_step(self, original: Method, scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """After an overflow, `GradScaler` skips the optimizer. That counts as a step, as it does under accelerate."""
        updates, result = self.updates, original(scaler, optimizer, *args, **kwargs)
        if optimizer is self.guard.run.optimizer and self.updates == updates and self.is_in_the_loop():
            self._before_step(optimizer, (optimizer,), {})
            self._after_step()
        return result
