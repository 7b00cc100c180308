"""The guard for hand-written loops."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from trainguard.batches.loader_tap import LoaderTap
from trainguard.compat.for_loop import ForLoop
from trainguard.compat.no_accelerator import NoAccelerator
from trainguard.compat.patcher import Patcher
from trainguard.core.findings import Report, skip
from trainguard.core.settings import live_guard_enabled, resolve
from trainguard.distributed.group import TRAINING, calling_code
from trainguard.inspection.launch import loader_length
from trainguard.inspection.setup import TrainingObjects, find_tokenizer
from trainguard.runtime import own_guards
from trainguard.runtime.loop_hooks import LoopHooks


class LoopGuard:
    """The callback's rules, cloning and probes, for a loop of your own.

        guard = LoopGuard(accelerator, model, optimizer)
        for batch in guard.watch(loader):
            ...

    Create it on every rank, after `accelerator.prepare`. It takes the callback's settings. A plain PyTorch loop passes
    None for the accelerator. The verdict is printed when the guard is deleted, or else when the program ends.
    """

    def __init__(
        self, accelerator: Any | None, model: nn.Module, optimizer: Any, tokenizer: Any = None, **settings: Any
    ) -> None:
        self._settings = resolve(**settings)
        accelerator = NoAccelerator() if accelerator is None else accelerator
        self._run = TrainingObjects(accelerator, model, optimizer, None)
        self._tokenizer = find_tokenizer(tokenizer)
        self._hooks: LoopHooks | None = None
        self._enabled = live_guard_enabled()
        self._unfinished = False
        """No evaluation completes an interrupted training."""
        self._training_loaders: list[Any] = []
        self._watching: list[Any] = []
        self._patcher = Patcher()
        self.report = Report()
        own_guards.note(accelerator)
        if not self._enabled:
            skip(self.report, "all", "TRAINGUARD is off")

    def watch(self, loader: Iterable[Any]) -> Iterator[Any]:
        """The loader's batches, each checked before you get it. Use it for evaluation loaders too."""
        code = calling_code()
        if self._enabled:
            self._enabled, occasion = False, TRAINING if self._is_for_training(loader) else code
            self._hooks = LoopHooks.create(self._run, self._tokenizer, loader, self._settings, self.report, occasion)
            if self._hooks is not None:  # Nothing else tells that a loop has had its last epoch.
                weakref.finalize(self, self._hooks.conclude)
        return iter(loader) if self._hooks is None else self._batches(self._hooks, loader, code)

    def _batches(self, hooks: LoopHooks, loader: Iterable[Any], code: str) -> Iterator[Any]:
        guard, trains = hooks.guard, self._is_for_training(loader)
        reporter = guard.reporter
        outer = reporter.step, reporter.split, guard.in_step
        with guard.aside():
            guard.end_forward()  # An evaluation may begin in the middle of a training batch.
            self._enter(hooks, loader, TRAINING if trains else code)
            tap, loop, whole = LoaderTap(loader), ForLoop(), False
            try:
                yield from self._pass(hooks, loader, tap, code, trains=trains)
                whole = True
            except GeneratorExit:
                whole = not loop.was_interrupted()
                if not whole:
                    hooks.report_failed_step(tap)
                raise
            finally:
                guard.abort()
                tap.close()
                reporter.step, reporter.split, guard.in_step = outer
                self._unfinished = not whole if trains else self._unfinished
                self._leave(hooks, ended=whole and not self._unfinished)

    def _pass(
        self, hooks: LoopHooks, loader: Iterable[Any], tap: LoaderTap, code: str, *, trains: bool
    ) -> Iterator[Any]:
        """A loader that is not known to train may be read on one rank alone, or be longer on some."""
        guard = hooks.guard
        reporter, ranks = guard.reporter, guard.sync.ranks
        together = ranks.size == 1 or (trains and (self._has_trained(loader) or not self._training_loaders))
        together = together or ranks.all_arrive(f"{code}/{loader_length(loader)}")
        iterator = iter(loader)
        while (collated := tap.take(iterator)) is not None:
            reporter.step = hooks.updates + 1 if trains else hooks.updates or None
            reporter.split = "train" if trains else "eval"
            guard.check_batches([collated], vote=together)
            guard.begin(collated.inputs)
            passes = hooks.backward_passes
            try:
                yield collated.inputs
            finally:
                if hooks.backward_passes != passes and not self._has_trained(loader):
                    self._training_loaders = [*self._training_loaders[-3:], loader]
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

    def _enter(self, hooks: LoopHooks, loader: Any, occasion: str) -> None:
        self._watching.append(loader)
        if len(self._watching) == 1:
            hooks.open(occasion)
            self._patcher = Patcher()
            self._patcher.wrap(self._run.model, "_call_impl", hooks.call_model)  # That is outside the model's hooks.
        if occasion == TRAINING:
            if isinstance(self._run.accelerator, NoAccelerator):
                self._run.accelerator.gradient_state.active_dataloader = loader
            hooks.begin_epoch()

    def _leave(self, hooks: LoopHooks, *, ended: bool) -> None:
        self._watching.pop()
        if not self._watching:
            self._patcher.undo()
            hooks.close(ended=ended)
