"""The guard for hand-written accelerate loops."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainguard.batches.loader_tap import LoaderTap
from trainguard.compat.for_loop import ForLoop
from trainguard.compat.patcher import Patcher
from trainguard.distributed.group import TRAINING, calling_code
from trainguard.engine.log import log_finding
from trainguard.engine.reporter import Reporter
from trainguard.facts.setup import Setup
from trainguard.findings import Report, TrainGuardError, skip
from trainguard.inspection.job import read_job
from trainguard.inspection.launch import loader_length
from trainguard.inspection.setup import TrainingObjects, find_tokenizer, read_model, read_tokenizer
from trainguard.inspection.source import caller
from trainguard.runtime.guard import Guard
from trainguard.settings import live_guard_enabled, resolve


class LoopGuard:
    """The callback's rules, cloning and probes, for a loop of your own.

        guard = LoopGuard(accelerator, model, optimizer)
        for batch in guard.watch(loader):
            ...

    Create it on every rank, after `accelerator.prepare`. It takes the callback's settings. With a `project_dir` on the
    accelerator, the report is kept in `_trainguard/report.json` there.
    """

    def __init__(
        self, accelerator: Any, model: nn.Module, optimizer: Any, tokenizer: Any = None, **settings: Any
    ) -> None:
        self._settings = resolve(**settings)
        self._run = TrainingObjects(accelerator, model, optimizer, None)
        self._tokenizer = find_tokenizer(tokenizer)
        self._guard: Guard | None = None
        self._enabled = live_guard_enabled()
        self._updates = 0
        self._unfinished = False
        """No evaluation completes an interrupted training."""
        self._training_loaders: list[Any] = []
        self._watching: list[Any] = []
        self._patcher = Patcher()
        self.report = Report()
        if not self._enabled:
            skip(self.report, "all", "TRAINGUARD is off")

    def watch(self, loader: Iterable[Any]) -> Iterator[Any]:
        """The loader's batches, each checked before you get it. Use it for evaluation loaders too."""
        code = calling_code()
        if self._enabled and self._guard is None:
            self._guard = self._create(caller(), TRAINING if self._is_for_training(loader) else code)
        return iter(loader) if self._guard is None else self._batches(self._guard, loader, code)

    def _create(self, loop: str | None, occasion: str) -> Guard | None:
        accelerator, model = self._run.accelerator, self._run.model
        folder = Path(accelerator.project_dir) / "_trainguard" if accelerator.project_dir else None
        loop, self._enabled = loop or "the training loop", False
        return Guard.create(
            Reporter(self._settings, self.report, live=True, folder=folder),
            self._run,
            lambda: Setup(
                read_model(model), read_tokenizer(self._tokenizer), loop, custom_update=loop, job=read_job(model)
            ),
            occasion,
        )

    def _batches(self, guard: Guard, loader: Iterable[Any], code: str) -> Iterator[Any]:
        reporter, trains = guard.reporter, self._is_for_training(loader)
        outer = reporter.step, reporter.split, guard.in_step
        with guard.aside():
            guard.end_forward()  # An evaluation may begin in the middle of a training batch.
            self._enter(guard, loader, TRAINING if trains else code)
            tap, loop, whole = LoaderTap(loader), ForLoop(), False
            try:
                yield from self._pass(guard, loader, tap, code, trains=trains)
                whole = True
            except GeneratorExit:
                whole = not loop.was_interrupted()
                if not whole:
                    _report_failed_step(guard, tap)
                raise
            finally:
                guard.abort()
                tap.close()
                reporter.step, reporter.split, guard.in_step = outer
                self._unfinished = not whole if trains else self._unfinished
                self._leave(guard, ended=whole and not self._unfinished)

    def _pass(self, guard: Guard, loader: Iterable[Any], tap: LoaderTap, code: str, *, trains: bool) -> Iterator[Any]:
        """A loader that is not known to train may be read on one rank alone, or be longer on some."""
        reporter, ranks = guard.reporter, guard.sync.ranks
        together = ranks.size == 1 or (trains and (self._has_trained(loader) or not self._training_loaders))
        together = together or ranks.all_come(f"{code}/{loader_length(loader)}")
        iterator = iter(loader)
        while (collated := tap.take(iterator)) is not None:
            reporter.step = self._updates + 1 if trains else self._updates or None
            reporter.split = "train" if trains else "eval"
            guard.check_batches([collated], vote=together)
            guard.begin(collated.inputs)
            yield collated.inputs
            guard.failed_step = None  # The loop has caught it.
            guard.end_forward()
            together = together or (trains and self._has_trained(loader))
        if tap.dispatched:
            guard.check_batches([], vote=together)
        if trains and ranks.size == 1:
            guard.monitors.send_data_end()
        if together:
            guard.sync.sync_and_raise(final=True)
        else:
            guard.sync.share()

    def _has_trained(self, loader: Any) -> bool:
        return any(loader is other for other in self._training_loaders)

    def _is_for_training(self, loader: Any) -> bool:
        """A model that was never put into training mode may still be trained, by its first loader."""
        if not torch.is_grad_enabled():
            return False
        known = self._has_trained(loader)
        if known or self._watching:
            return known
        return self._run.model.training or not self._training_loaders

    def _enter(self, guard: Guard, loader: Any, occasion: str) -> None:
        self._watching.append(loader)
        if len(self._watching) == 1:
            guard.open(self._run.model, occasion, self._updates)
            self._patcher = Patcher()
            self._patcher.wrap(self._run.accelerator, "backward", self._backward)
            self._patcher.wrap(self._run.optimizer, "step", self._step)
            self._patcher.wrap(self._run.model, "_call_impl", self._forward)  # That is outside the model's hooks.
        if occasion == TRAINING:
            if not guard.monitors.attached:
                guard.monitors.attach(guard.run)
                guard.monitors.send("start")
            guard.monitors.send_epoch()

    def _leave(self, guard: Guard, *, ended: bool) -> None:
        self._watching.pop()
        if not self._watching:
            self._patcher.undo()
            guard.monitors.send_last("pause")
            guard.close(ended=ended)

    def _forward(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._guard is not None and self._guard.in_forward is not None:
            return self._explaining(call, *args, **kwargs)
        return call(*args, **kwargs)

    def _explaining(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """An exception in the loop's body never passes through `watch`, so it is met where it arises."""
        try:
            return call(*args, **kwargs)
        except Exception as error:
            assert self._guard is not None
            self._guard.fail(error)
            raise

    def _backward(self, original: Callable[..., Any], loss: Any, **kwargs: Any) -> Any:
        assert self._guard is not None
        self._guard.in_step = True  # The loop may have caught an exception of its first try.
        if not self._has_trained(self._watching[-1]):
            self._training_loaders = [*self._training_loaders[-3:], self._watching[-1]]
        return self._explaining(self._guard.backward, original, loss, **kwargs)

    def _step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        guard = self._guard
        assert guard is not None
        guard.end_forward()
        if not self._run.accelerator.sync_gradients:
            return original(*args, **kwargs)
        guard.before_update()
        result = original(*args, **kwargs)
        guard.monitors.send("after_update")
        self._updates += 1
        return result


def _report_failed_step(guard: Guard, tap: LoaderTap) -> None:
    """The exception is past the guard by now, so the finding is logged beside it."""
    if (step := guard.failed_step) is None:
        return
    step.build = tap.builder()
    step.report(guard.reporter, guard.run.dry_run)
    try:
        guard.sync.raise_without_sync()
    except TrainGuardError as error:
        for finding in error.findings if guard.sync.ranks.size == 1 else ():
            log_finding(finding)
