"""Guards an accelerate loop that does not use trainguard, for `trainguard run`.

Such a loop may peek into its loaders, interleave them or have none. So a batch is checked only when the model is called
with it. Any other call of the model that builds a graph counts as a batch made of its arguments.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet, ref

import torch

from trainguard.batches.collate import CollatedBatch
from trainguard.batches.loader_tap import LoaderTap
from trainguard.compat import models
from trainguard.compat.patcher import PatchedMethod, Patcher
from trainguard.compat.torch_ import loop_patches
from trainguard.compat.torch_.tensors import tensors_in, version
from trainguard.core.findings import Report, skip
from trainguard.core.settings import Settings
from trainguard.distributed.group import TRAINING
from trainguard.engine.log import logger
from trainguard.inspection.setup import TrainingObjects
from trainguard.runtime.guard import Method
from trainguard.runtime.loop_driver import LoaderPass, LoopDriver
from trainguard.runtime.loop_hooks import LoopHooks

_COMPILED_CALLER = (
    "the loop uses `model.compile()` or compiles a function outside the model; "
    "use `model = torch.compile(model)` before the first step, or add a trainguard.LoopGuard"
)


@dataclass(eq=False)
class _PreparedPass(LoaderPass):
    tap: LoaderTap | None = None
    """None if the same loader is already being read. The batches of this pass are then not followed."""
    latest: CollatedBatch | None = None
    """The latest batch, until the model is called with it."""
    versions: dict[int, int] = field(default_factory=dict)
    """The version counter of each of its tensors, by their `id`."""
    split: str | None = None
    """Known once the model has been called with one of the batches."""


class UneditedLoop(LoopDriver[_PreparedPass]):
    """It lives as long as its model. Between passes over a loader, only the model and the compiler are patched."""

    def __init__(self, run: TrainingObjects, settings: Settings, on_start: Callable[[], None]) -> None:
        super().__init__()
        self.run, self.report = run, Report()
        self._settings, self._on_start = settings, on_start
        self._hooks: LoopHooks | None = None
        self._process = os.getpid()
        self._in_call = self._in_epoch = self._was_in_train_mode = False
        self._training_loaders: WeakSet[Any] = WeakSet()
        self._latest_input: Callable[[], torch.Tensor | None] = lambda: None
        self._updates_at_last_vote = -1
        self._watch_model(run.model, self._call)
        self._compiler_patcher = _watch_compiler(ref(self))

    @property
    def is_on(self) -> bool:
        return self._model_patcher.is_on and os.getpid() == self._process

    @property
    def has_begun(self) -> bool:
        return self._hooks is not None

    def watch(self, loader: Any, iterate: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        return self._follow(_PreparedPass(loader, iterate))

    def end(self, error: BaseException | None) -> None:
        """The program has ended, or has finished with this model."""
        if self.is_on and (hooks := self._hooks) is not None:
            self._close(LoaderTap(None), completed=error is None)
            hooks.conclude(error)
        self._model_patcher.undo()
        self._compiler_patcher.undo()

    def switch_to_compiled(self, compiled: Any) -> None:
        """The program has compiled the model, and will call the result."""
        self.run.model = compiled
        self._watch_model(compiled, self._call)

    def stop_for_compiled_caller(self) -> None:
        """Compiled code outside the model may call the model, and the guard's wrapper cannot be compiled."""
        if self.is_on and not self._in_call:
            skip(self.report, "all", _COMPILED_CALLER, incomplete=True)
            self._on_start()
            if self.run.accelerator.is_main_process:
                logger.info("trainguard stops watching: %s", _COMPILED_CALLER)
            self.end(None)

    def __del__(self) -> None:
        self.end(None)

    @contextmanager
    def _around_pass(self, current: _PreparedPass) -> Iterator[None]:
        if any(other.loader is current.loader and other.tap is not None for other in self._passes):
            yield
            return
        current.tap = LoaderTap(current.loader)
        try:
            yield
        finally:
            if current.split == "train" and self._hooks is not None:
                self._hooks.training_unfinished = not current.completed
            if current.split == "train" or (current.split and not self._in_epoch):
                self._close(current.tap, completed=current.completed)
            current.tap.close()

    def _batches(self, current: _PreparedPass) -> Iterator[Any]:
        iterator = current.iterate()
        if current.tap is None:
            yield from iterator
            return
        while (collated := current.tap.take(iterator)) is not None:
            if collated.error is not None:
                self._raise_for(collated)
            current.latest, current.versions = collated, _versions(tensors_in(collated.inputs))
            yield collated.inputs
        if current.split == "train" and (hooks := self._hooks) and hooks.is_open and hooks.guard.sync.ranks.size == 1:
            hooks.guard.monitors.send_data_end()
            hooks.guard.sync.share()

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
        hooks = self._hooks or (self._create_hooks() if torch.is_grad_enabled() else None)
        if hooks is None or not hooks.is_in_the_loop():
            return call(*args, **kwargs)
        found = None
        with hooks.guard.reporter.catch_internal("batch"):
            found = self._batch_of_call(hooks, args, kwargs)
        if found is None:
            return call(*args, **kwargs)
        collated, split = found
        hooks.open(TRAINING)
        run_batch = self._train if split == "train" else self._evaluate
        return run_batch(hooks, collated, call, args, kwargs)

    def _create_hooks(self) -> LoopHooks | None:
        self._on_start()
        loader = self._passes[0].loader if self._passes else None
        self._hooks = LoopHooks.create(self.run, loader, self._settings, self.report, TRAINING)
        if self._hooks is None:
            self._model_patcher.undo()
        else:
            self._hooks.open(TRAINING)
        return self._hooks

    def _batch_of_call(self, hooks: LoopHooks, args: Any, kwargs: Any) -> tuple[CollatedBatch, str] | None:
        """The call's batch and split. None if it repeats the last call's inputs, or neither trains nor evaluates."""
        given, has_graph, model = tensors_in([args, kwargs]), torch.is_grad_enabled(), self.run.model
        waiting = (each for each in self._passes if each.latest is not None)
        source = next((each for each in waiting if not each.versions.keys().isdisjoint(map(id, given))), None)
        repeats = self._updates_at_last_vote == hooks.updates and given and self._latest_input() is given[0]
        # After calls in training mode, a call in eval mode is an export, an adversarial attack or a prediction.
        is_inference = self._was_in_train_mode and not model.training
        self._was_in_train_mode |= model.training
        if not given or (source is None and (repeats or is_inference)):
            return None
        is_new_loader = source is not None and source.loader not in self._training_loaders
        if evaluates := is_new_loader and not (has_graph and model.training) and bool(self._training_loaders):
            if hooks.guard.sync.ranks.size > 1 and not hooks.guard.sync.ranks.connected:
                return None
        elif not has_graph:
            return None
        self._latest_input, loaded, split = ref(given[0]), None, "eval" if evaluates else "train"
        if source is not None:
            loaded, source.latest, source.split = source.latest, None, split
            if evaluates:
                hooks.guard.run.loaders["eval"] = source.loader
            else:
                self._training_loaders.add(source.loader)
            if loaded is not None and _versions(given).items() <= source.versions.items():
                return loaded, split
        is_mapping = len(args) == 1 and not kwargs and isinstance(args[0], Mapping)
        collated = LoaderTap(None).claim(args[0] if is_mapping else models.named_arguments(model, args, kwargs))
        if loaded is not None and loaded.batch is not None and collated.batch is not None:
            collated.facts, collated.saw_rows = loaded.facts + collated.facts, loaded.saw_rows
            collated.batch.rows = loaded.batch.rows
        return collated, split

    def _train(self, hooks: LoopHooks, collated: CollatedBatch, call: Method, args: Any, kwargs: Any) -> Any:
        """All ranks vote at their first call after each update. The number of further calls may differ by rank."""
        if not self._in_epoch:
            self._in_epoch = True
            hooks.begin_epoch(next((each.loader for each in self._passes if each.split == "train"), None))
        is_first, self._updates_at_last_vote = self._updates_at_last_vote != hooks.updates, hooks.updates
        hooks.guard.failed_step = None
        hooks.begin_batch(collated, trains=True, vote=is_first, same_step=not is_first)
        output = hooks.call_model(call, *args, **kwargs)
        hooks.guard.end_forward()
        return output

    def _evaluate(self, hooks: LoopHooks, collated: CollatedBatch, call: Method, args: Any, kwargs: Any) -> Any:
        with hooks.keeping_step(), hooks.guard.suspend_step():
            hooks.begin_batch(collated, trains=False, vote=False)
            output = hooks.call_model(call, *args, **kwargs)
            hooks.guard.end_forward()
        return output

    def _close(self, tap: LoaderTap, *, completed: bool) -> None:
        if (hooks := self._hooks) is not None and hooks.is_open and not self._in_call:
            self._in_epoch = False
            if not completed:
                hooks.report_failed_step(tap)
            hooks.guard.abort()
            hooks.close(completed=completed)

    def _raise_for(self, collated: CollatedBatch) -> None:
        assert collated.error is not None
        if self.is_on and (hooks := self._hooks or self._create_hooks()) is not None:
            hooks.guard.check_batches([collated], vote=False, same_step=True)
        raise collated.error


def _watch_compiler(weak_loop: ref[UneditedLoop]) -> Patcher:
    """These patches are global, so they must not keep the loop alive."""

    def compile_(original: Method, model: Any = None, **options: Any) -> Any:
        if (loop := weak_loop()) is not None and isinstance(model, PatchedMethod) and model.__self__ is loop.run.model:
            loop.stop_for_compiled_caller()  # `Module.compile` is about to compile the guard's wrapper.
            model = model.__wrapped__
        compiled = original(model, **options)
        if loop is not None and model is loop.run.model and loop.is_on and not loop.has_begun:
            loop.switch_to_compiled(compiled)
        return compiled

    def switch(original: Method, callback: Any) -> Any:
        if callback is not None and (loop := weak_loop()) is not None:
            loop.stop_for_compiled_caller()
        return original(callback)

    patcher = Patcher()
    loop_patches.wrap_compile(patcher, compile_)
    loop_patches.wrap_compiler_switch(patcher, switch)
    return patcher


def _versions(tensors: list[torch.Tensor]) -> dict[int, int]:
    return {id(tensor): version(tensor) for tensor in tensors}
