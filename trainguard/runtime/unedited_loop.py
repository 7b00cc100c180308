"""Guards an accelerate loop that knows nothing of trainguard.

Such a loop may peek into its loaders, interleave them or have none. So a loader only offers its batches, and the guard
takes one up when the model is called with it. Any other call that builds a graph is a batch of its own arguments.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any
from weakref import WeakSet, ref

import torch

from trainguard.batches.collate import CollatedBatch
from trainguard.batches.loader_tap import LoaderTap
from trainguard.compat import models
from trainguard.compat.for_loop import ForLoop
from trainguard.compat.patcher import PatchedMethod, Patcher
from trainguard.compat.torch_.tensors import SWITCHES_COMPILER, tensors_in, version
from trainguard.core.findings import Report, skip
from trainguard.core.settings import Settings
from trainguard.distributed.group import TRAINING
from trainguard.engine.log import logger
from trainguard.inspection.setup import TrainingObjects
from trainguard.runtime.loop_hooks import LoopHooks, Method


@dataclass
class _Offer:
    """One pass over a loader, and its latest batch."""

    loader: Any
    tap: LoaderTap
    collated: CollatedBatch | None = None
    versions: dict[int, int] = field(default_factory=dict)
    split: str | None = None
    """Known once the guard has taken up one of its batches."""


class UneditedLoop:
    """It lives as long as its model. Between passes over a loader, nothing else is patched."""

    def __init__(self, run: TrainingObjects, tokenizer: Any, settings: Settings, on_start: Callable[[], None]) -> None:
        self.run, self.report = run, Report()
        self._tokenizer, self._settings, self._on_start = tokenizer, settings, on_start
        self._hooks: LoopHooks | None = None
        self._process = os.getpid()
        self._is_open = self._in_call = self._in_epoch = self._unfinished = self._was_in_train_mode = False
        self._offers: dict[int, _Offer] = {}
        self._trained: WeakSet[Any] = WeakSet()
        self._latest: Callable[[], torch.Tensor | None] = lambda: None
        self._voted_at = -1
        self._patcher = Patcher()
        self._patcher.wrap(run.model, "_call_impl", self._call)
        self._compiler = _watch_the_compiler(ref(self))

    @property
    def is_on(self) -> bool:
        return self._patcher.is_on and os.getpid() == self._process

    @property
    def has_begun(self) -> bool:
        return self._hooks is not None

    def batches(self, iterate: Callable[[], Iterator[Any]], loader: Any) -> Iterator[Any]:
        """Takes the place of a prepared loader's iteration."""
        if id(loader) in self._offers:  # Other code reads it in the middle of a pass.
            yield from iterate()
            return
        offer = self._offers[id(loader)] = _Offer(loader, LoaderTap(loader))
        loop, whole = ForLoop(), False
        try:
            iterator = iterate()
            while (collated := offer.tap.take(iterator)) is not None:
                if collated.error is not None:
                    self._raise_for(collated)
                offer.collated, offer.versions = collated, _versions(tensors_in(collated.inputs))
                yield collated.inputs
            whole = True
            if offer.split == "train" and self._is_open and self._hooks and self._hooks.guard.sync.ranks.size == 1:
                self._hooks.guard.monitors.send_data_end()
                self._hooks.guard.sync.share()
        except GeneratorExit:
            whole = not loop.was_interrupted()
            raise
        finally:
            del self._offers[id(loader)]
            if offer.split == "train":
                self._unfinished = not whole
            if offer.split == "train" or (offer.split and not self._in_epoch):
                self._close(offer.tap, whole=whole)
            offer.tap.close()

    def end(self, error: BaseException | None) -> None:
        """The program is over, or done with this model."""
        if self._patcher.is_on and os.getpid() == self._process and (hooks := self._hooks) is not None:
            self._close(LoaderTap(None), whole=error is None)
            hooks.conclude(error)
        self._patcher.undo()
        self._compiler.undo()

    def follow_into(self, compiled: Any) -> None:
        """The program has compiled the model, and will call that."""
        self._patcher.undo()
        self._patcher, self.run.model = Patcher(), compiled
        self._patcher.wrap(compiled, "_call_impl", self._call)

    def make_way_for_the_compiler(self) -> None:
        """Compiled code that is no part of the model may call it, and cannot call the guard."""
        if self.is_on and not self._in_call:
            reason = "the loop runs compiled code outside the model; compile the model itself, or use a LoopGuard"
            skip(self.report, "all", reason, incomplete=True)
            self._on_start()
            self._say(f"stops watching: {reason}")
            self.end(None)

    def __del__(self) -> None:
        self.end(None)

    def _call(self, call: Method, /, *args: Any, **kwargs: Any) -> Any:
        if self._in_call:
            return call(*args, **kwargs)
        self._in_call = True
        try:
            return self._guarded_call(call, args, kwargs)
        finally:
            self._in_call = False

    def _guarded_call(self, call: Method, args: Any, kwargs: Any) -> Any:
        if not self.is_on or torch.jit.is_tracing() or kwargs.get("past_key_values") is not None:
            return call(*args, **kwargs)
        hooks = self._hooks or (self._create() if torch.is_grad_enabled() else None)
        if hooks is None or not hooks.is_in_the_loop():
            return call(*args, **kwargs)
        taken = None
        with hooks.guard.reporter.catch_internal("batch"):
            taken = self._take(hooks, args, kwargs)
        if taken is None:
            return call(*args, **kwargs)
        collated, split = taken
        forward = partial(hooks.call_model, call, *args, **kwargs)
        return self._train(hooks, collated, forward) if split == "train" else self._evaluate(hooks, collated, forward)

    def _create(self) -> LoopHooks | None:
        self._on_start()
        loader = next((offer.loader for offer in self._offers.values()), None)
        self._hooks = LoopHooks.create(self.run, self._tokenizer, loader, self._settings, self.report, TRAINING)
        if self._hooks is None:
            self._patcher.undo()
        else:
            self._open(self._hooks)
        return self._hooks

    def _take(self, hooks: LoopHooks, args: Any, kwargs: Any) -> tuple[CollatedBatch, str] | None:
        """The call's batch and split. None if it repeats the last call's inputs, or is no pass of a batch."""
        given, has_graph = tensors_in([args, kwargs]), torch.is_grad_enabled()
        offers = (each for each in self._offers.values() if each.collated is not None)
        offer = next((each for each in offers if not each.versions.keys().isdisjoint(map(id, given))), None)
        repeats = offer is None and self._voted_at == hooks.updates and given and self._latest() is given[0]
        # After passes in training mode, one in evaluation mode is an export, an attack or a prediction.
        is_aside = offer is None and self._was_in_train_mode and not self.run.model.training
        self._was_in_train_mode |= self.run.model.training
        if not given or repeats or is_aside:
            return None
        is_known = offer is not None and offer.loader in self._trained
        evaluates = offer is not None and not is_known and not (has_graph and self.run.model.training)
        if evaluates := evaluates and bool(self._trained):
            if hooks.guard.sync.ranks.size > 1 and not hooks.guard.sync.ranks.connected:
                return None
        elif not has_graph:
            return None
        self._latest, offered, split = ref(given[0]), None, "eval" if evaluates else "train"
        if offer is not None:
            offered, offer.collated, offer.split = offer.collated, None, split
            self._trained.update([] if evaluates else [offer.loader])
            if offered is not None and _versions(given).items() <= offer.versions.items():
                return offered, split
        is_whole = len(args) == 1 and not kwargs and isinstance(args[0], Mapping)
        collated = LoaderTap(None).claim(args[0] if is_whole else models.named_arguments(self.run.model, args, kwargs))
        if offered is not None and offered.batch is not None and collated.batch is not None:
            collated.facts, collated.saw_rows = offered.facts + collated.facts, offered.saw_rows
            collated.batch.rows = offered.batch.rows
        return collated, split

    def _train(self, hooks: LoopHooks, collated: CollatedBatch, forward: Callable[[], Any]) -> Any:
        """All ranks make a first pass after each update, and vote there. How many passes follow may differ."""
        guard = hooks.guard
        self._open(hooks)
        if not self._in_epoch:
            self._in_epoch = True
            hooks.begin_epoch()
        first, self._voted_at = self._voted_at != hooks.updates, hooks.updates
        guard.reporter.step, guard.reporter.split, guard.failed_step = hooks.updates + 1, "train", None
        guard.check_batches([collated], vote=first, further=not first)
        return _pass(hooks, collated, forward)

    def _evaluate(self, hooks: LoopHooks, collated: CollatedBatch, forward: Callable[[], Any]) -> Any:
        guard, reporter = hooks.guard, hooks.guard.reporter
        self._open(hooks)
        outer = reporter.step, reporter.split, guard.in_step
        reporter.step, reporter.split = hooks.updates or None, "eval"
        try:
            with guard.aside():
                guard.check_batches([collated], vote=False)
                return _pass(hooks, collated, forward)
        finally:
            reporter.step, reporter.split, guard.in_step = outer

    def _open(self, hooks: LoopHooks) -> None:
        if not self._is_open:
            self._is_open = True
            hooks.open(TRAINING)

    def _close(self, tap: LoaderTap, *, whole: bool) -> None:
        if self._is_open and not self._in_call and (hooks := self._hooks) is not None:
            self._is_open = self._in_epoch = False
            if not whole:
                hooks.report_failed_step(tap)
            hooks.guard.abort()
            hooks.close(ended=whole and not self._unfinished)

    def _raise_for(self, collated: CollatedBatch) -> None:
        assert collated.error is not None
        if self.is_on and (hooks := self._hooks or self._create()) is not None:
            hooks.guard.check_batches([collated], vote=False, further=True)
        raise collated.error

    def _say(self, text: str) -> None:
        if self.run.accelerator.is_main_process:
            logger.info("trainguard %s", text)


def _watch_the_compiler(loop: ref[UneditedLoop]) -> Patcher:
    """Its patches are of modules, so they must not keep the loop alive."""

    def compile_(original: Method, model: Any = None, **options: Any) -> Any:
        if (known := loop()) is not None and isinstance(model, PatchedMethod) and model.__self__ is known.run.model:
            known.make_way_for_the_compiler()  # `Module.compile` has looked its call up.
            model = model.__wrapped__
        compiled = original(model, **options)
        if known is not None and model is known.run.model and known.is_on and not known.has_begun:
            known.follow_into(compiled)
        return compiled

    def switch(original: Method, callback: Any) -> Any:
        if callback is not None and (known := loop()) is not None:
            known.make_way_for_the_compiler()
        return original(callback)

    patcher = Patcher()
    patcher.wrap(torch, "compile", compile_)
    patcher.wrap(import_module("torch._dynamo.eval_frame"), SWITCHES_COMPILER, switch)
    return patcher


def _pass(hooks: LoopHooks, collated: CollatedBatch, forward: Callable[[], Any]) -> Any:
    hooks.guard.begin(collated.inputs)
    output = forward()
    hooks.guard.end_forward()
    return output


def _versions(tensors: list[torch.Tensor]) -> dict[int, int]:
    return {id(tensor): version(tensor) for tensor in tensors}
