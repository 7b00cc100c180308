"""Wires a `Guard` into a hand-written loop: its model's call, its backward pass and its optimizer's step."""

import os
import sys
import threading
from collections import Counter
from collections.abc import Callable
from functools import partial, wraps
from itertools import count
from pathlib import Path
from typing import Any

import torch

from trainguard.batches.loader_tap import LoaderTap
from trainguard.checks.monitor import ModelCall
from trainguard.compat.models import named_arguments
from trainguard.compat.no_accelerator import NoAccelerator
from trainguard.compat.patcher import Patcher
from trainguard.compat.torch_.graph import backward_number, may_reach_weights
from trainguard.compat.torch_.scaling import LossScaling
from trainguard.core.findings import Report, TrainGuardError
from trainguard.core.settings import Settings
from trainguard.engine.closing_line import closing_line
from trainguard.engine.log import log_finding, logger
from trainguard.engine.report_files import ReportFiles
from trainguard.engine.reporter import Reporter
from trainguard.inspection.setup import TrainingObjects, read_loop_setup
from trainguard.inspection.source import caller
from trainguard.runtime import own_guards
from trainguard.runtime.guard import Guard

Method = Callable[..., Any]
OPENING_CALLS = 2


class LoopHooks:
    def __init__(self, guard: Guard) -> None:
        self.guard, self.updates, self.backward_passes = guard, 0, 0
        self._patcher = Patcher()
        self._calls: Counter[str | None] = Counter()
        self._in_backward = False
        self._passes_at_update = 0
        self._scaling: LossScaling | None = None
        """In a loop without an accelerator, while it is open."""
        self._owner = os.getpid(), threading.get_ident()
        self._earlier_uncaught = id(getattr(sys, "last_value", None))

    @classmethod
    def create(
        cls, run: TrainingObjects, tokenizer: Any, loader: Any, settings: Settings, report: Report, occasion: str
    ) -> "LoopHooks | None":
        """None after a bug of trainguard's own."""
        files, project = None, run.accelerator.project_dir
        if run.accelerator.is_main_process:
            files = ReportFiles(Path(project) if project else None, settings.report_dir)
            files.begin("training", stops_on_error=settings.on_error == "raise")
        reporter = Reporter(settings, report, live=True, files=files)
        reporter.saver.may_continue = own_guards.is_under_run
        guard = Guard.create(
            reporter, run, lambda: read_loop_setup(run, tokenizer, loader, caller() or "the training loop"), occasion
        )
        if files is not None:
            logger.info("trainguard %s", "is watching this loop" if guard else closing_line(files, can_verify=False))
        return None if guard is None else cls(guard)

    def open(self, occasion: str) -> None:
        run = self.guard.run
        self.guard.open(run.model, occasion, self.updates)
        self._patcher, self._owner = Patcher(), (os.getpid(), threading.get_ident())
        if isinstance(run.accelerator, NoAccelerator):
            self._scaling = LossScaling(self._patcher, partial(setattr, run.accelerator, "scaler"), self._scaled_step)
        else:
            self._patcher.wrap(run.accelerator, "backward", self._backward)
        self._patcher.wrap(torch.Tensor, "backward", self._bare_backward)
        self._patcher.wrap(run.optimizer, "step", self._step)

    def begin_epoch(self) -> None:
        if not (monitors := self.guard.monitors).attached:
            monitors.attach(self.guard.run)
            monitors.send_rare("start")
        monitors.send_epoch()

    def close(self, *, ended: bool) -> None:
        self._patcher.undo()
        self._scaling, self.guard.run.interrupted = None, not ended
        self.guard.monitors.send_last("pause")
        self.guard.close(ended=ended)

    def conclude(self, error: BaseException | None = None) -> None:
        """The loop will not come back. Nothing is left to stop, so nothing is raised."""
        if os.getpid() != self._owner[0]:
            return
        reporter, uncaught = self.guard.reporter, getattr(sys, "last_value", None)
        if error is None and id(uncaught) != self._earlier_uncaught and not hasattr(sys, "ps1"):
            error = uncaught  # Python sets it as it prints the exception that ends the program, or at a prompt.
        reporter.pending.raises, reporter.saver.may_continue, reporter.step, reporter.split = False, False, None, None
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
        """Not in a dry run, a loader's worker, another thread or a recomputation."""
        return (os.getpid(), threading.get_ident()) == self._owner and backward_number() < 0

    def call_model(self, call: Method, /, *args: Any, **kwargs: Any) -> Any:
        guard = self.guard
        if guard.in_forward is None or torch.compiler.is_compiling():
            return call(*args, **kwargs)
        if guard.monitors.hooks["evaluation"] and guard.reporter.split == "eval" and self.is_in_the_loop():
            guard.monitors.send("evaluation")
        inputs, output = guard.in_forward.inputs, self._explaining(call, *args, **kwargs)
        if self._calls[split := guard.reporter.split] < OPENING_CALLS and self.is_in_the_loop():
            self._calls[split] += 1
            with guard.reporter.catch_internal("batch"):
                guard.monitors.send("called", ModelCall(inputs, named_arguments(guard.run.model, args, kwargs), output))
        return output

    def report_failed_step(self, tap: LoaderTap) -> None:
        """The exception is past the guard by now, so the finding is logged beside it."""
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

    def _explaining(self, call: Method, /, *args: Any, **kwargs: Any) -> Any:
        """An exception in the loop's body never passes through the guard, so it is met where it arises."""
        try:
            return call(*args, **kwargs)
        except Exception as error:
            self.guard.fail(error)
            raise

    def _backward(self, original: Method, loss: Any, *args: Any, **kwargs: Any) -> Any:
        guard = self.guard
        guard.in_step = self._in_backward = True  # The loop may have caught an exception of its first try.
        self.backward_passes += 1
        try:
            return self._explaining(guard.backward, lambda loss: original(loss, *args, **kwargs), loss)
        finally:
            self._in_backward = False

    def _bare_backward(self, original: Method, loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """A loop may call `loss.backward()` itself. With arguments, that may be for something else than an update."""
        guard = self.guard
        is_plain = not (args or kwargs.keys() - {"retain_graph"}) and guard.reporter.split == "train"
        if self._in_backward or not (is_plain and guard.in_step and self.is_in_the_loop()):
            return original(loss, *args, **kwargs)
        if not may_reach_weights(loss, ()):  # As for cached representations, whose own pass follows.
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

    def _step(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        guard = self.guard
        closure = args[0] if len(args) == 1 else kwargs.get("closure")
        is_due = guard.run.accelerator.sync_gradients
        if is_due and callable(closure) and self.backward_passes == self._passes_at_update:
            return self._step_with(closure, original, kwargs, by_name=not args)
        guard.end_forward()
        if not is_due:
            return original(*args, **kwargs)
        guard.before_update()
        result = original(*args, **kwargs)
        self._after_update()
        return result

    def _step_with(self, closure: Method, step: Method, options: dict[str, Any], *, by_name: bool) -> Any:
        """The closure's first pass makes the step's gradients. Its further ones, as in L-BFGS, are not followed."""
        guard, calls = self.guard, count()

        @wraps(closure)
        def followed(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            if not next(calls):
                guard.end_forward()
                guard.before_update()
                guard.in_step = False
            return loss

        result = step(**options | {"closure": followed}) if by_name else step(followed, **options)
        guard.in_step = True
        self._after_update()
        return result

    def _scaled_step(self, original: Method, scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """After an overflow the scaler does not call the optimizer. That is a step too, as it is under accelerate."""
        updates, result = self.updates, original(scaler, optimizer, *args, **kwargs)
        if optimizer is self.guard.run.optimizer and self.updates == updates and self.is_in_the_loop():
            self._step(lambda: None)
        return result

    def _after_update(self) -> None:
        self.guard.monitors.send("after_update")
        self.updates, self._passes_at_update = self.updates + 1, self.backward_passes
