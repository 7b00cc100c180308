"""Follows a script to the first forward pass of its hand-written training loop, without running that pass."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from traceback import walk_stack
from typing import Any, NoReturn

import torch
from torch.utils.data import DataLoader

from trainguard.compat import accelerate_, models
from trainguard.compat.patcher import Patcher
from trainguard.compat.script_mode.models import keep_batches_on_host
from trainguard.compat.torch_ import loop_patches
from trainguard.compat.torch_.tensors import tensors_in
from trainguard.core.settings import Settings
from trainguard.inspection.setup import TrainingObjects, find_tokenizer
from trainguard.inspection.source import causes, innermost_line
from trainguard.preflight.loops.route import Handed, Route
from trainguard.preflight.loops.stand_in import StandInOutput, loss_reader
from trainguard.runtime import loop_guards
from trainguard.runtime.loop_driver import LoaderPass, LoopDriver
from trainguard.runtime.prepared import loop_among, processor_of

Method = Callable[..., Any]
MAX_CALLS = 3
"""A script may test its model before the loop. After this many calls without a backward pass, the last is checked."""


@dataclass
class FoundLoop:
    run: TrainingObjects
    tokenizer: Any
    settings: Settings | None = None
    """The settings of the script's `LoopGuard`, if it has one."""
    place: str = "the training loop"
    arguments: dict[str, Any] = field(default_factory=dict)
    """The arguments of the loop's first call of the model. Empty if the loader raised before that call."""
    positional: tuple[str, ...] = ()
    loader: Any = None
    batch: Any = None
    route: Route | None = None
    """How `batch`, which came from `loader`, maps to the arguments. None if they are not unchanged parts of a batch."""
    read_loss: Callable[[Any], Any] | None = None
    """Extracts the loss from the model's output, if the loop trains on that loss alone."""
    prepared: list[Any] = field(default_factory=list)
    """Everything that the script has passed to `accelerator.prepare`."""


class LoopSearch(LoopDriver[LoaderPass]):
    """`on_found` checks the loop, and ends the script. No loop is looked for once the script `has_trainer`."""

    def __init__(self, patcher: Patcher, on_found: Callable[[FoundLoop], NoReturn], has_trainer: Method) -> None:
        super().__init__()
        self._on_found, self._has_trainer = on_found, has_trainer
        self._eager_mode = ExitStack()
        self._loop: FoundLoop | None = None
        self._prepared: list[Any] = []
        self._handed: dict[int, Handed] = {}
        self._output: StandInOutput | None = None
        self._calls, self._is_over = 0, False
        self._called: FoundLoop | None = None
        self._failed: tuple[Exception, FoundLoop] | None = None
        loop_guards.search = self
        accelerate_.wrap_loader_iteration(patcher, self._iterate_prepared)

    def note_guard(self, run: TrainingObjects, tokenizer: Any, settings: Settings) -> None:
        """The script has created a `LoopGuard`."""
        self._watch_loop(FoundLoop(run, tokenizer, settings))

    def watch(self, loader: Iterable[Any]) -> Iterator[Any]:
        """Replaces `LoopGuard.watch`."""
        return self._follow(LoaderPass(loader, partial(iter, loader)))

    def note_prepared(self, accelerator: Any, parts: list[Any]) -> None:
        self._prepared += parts
        is_guarded = self._loop is not None and self._loop.settings is not None
        if not is_guarded and (run := loop_among(accelerator, self._prepared)) is not None:
            loaders = (part for part in self._prepared if isinstance(part, DataLoader))
            self._watch_loop(FoundLoop(run, find_tokenizer(processor_of(loaders, run.model))))

    def end_at_call(self) -> None:
        """Ends the script if its loop has called the model. The loss that it trains on is then unknown."""
        if self._called is not None:
            self._on_found(self._called)

    def loop_behind(self, error: BaseException | None) -> FoundLoop | None:
        """The loop, if its loader raised this exception or one of its causes."""
        return self._failed[1] if self._failed and any(cause is self._failed[0] for cause in causes(error)) else None

    def stop(self) -> None:
        """Removes the patches of the model and of torch."""
        self._is_over, loop_guards.search = True, None
        self._model_patcher.undo()
        self._eager_mode.close()

    def _watch_loop(self, loop: FoundLoop) -> None:
        if self._is_over or self._called is not None:
            return
        if self._loop is None:
            self._eager_mode.enter_context(torch.compiler.set_stance("force_eager"))
        self._loop, loop.prepared = loop, self._prepared
        model, call = models.unwrapped(loop.run.model), partial(self._call, loop)
        self._watch_model(model, call)
        loop_patches.wrap_model_forward(self._model_patcher, model, call)
        loop_patches.wrap_tensor_backward(self._model_patcher, self._backward)
        keep_batches_on_host(self._model_patcher)

    def _iterate_prepared(self, original: Method, loader: Any) -> Iterator[Any]:
        return self._follow(LoaderPass(loader, partial(original, loader)))

    def _batches(self, current: LoaderPass) -> Iterator[Any]:
        loader = current.loader
        try:
            for batch in current.iterate():
                self._handed[id(loader)] = Handed(loader, batch)
                yield batch
        except Exception as error:
            is_new = self._failed is None or self._failed[0] is not error  # A watched loader may wrap a prepared one.
            if is_new and self._loop is not None and torch.is_grad_enabled() and not self._has_trainer():
                self._failed = error, replace(self._loop, loader=loader, place=_user_line())
            raise

    def _call(self, loop: FoundLoop, original: Method, /, *args: Any, **kwargs: Any) -> Any:
        model = models.unwrapped(loop.run.model)
        if self._has_trainer() or not torch.is_grad_enabled() or not _accepts(model, args, kwargs):
            return original(*args, **kwargs)
        if any(tensor.is_meta for tensor in tensors_in([args, kwargs])):
            raise RuntimeError("the model is called with a tensor on the meta device")
        names = list(models.named_arguments(model, args, {}))
        names += [f"argument {number}" for number in range(len(names), len(args))]
        arguments = dict(zip(names, args, strict=True)) | kwargs
        self._called = called = replace(loop, place=_user_line(), arguments=arguments, positional=tuple(names))
        for handed in self._handed.values():
            if route := handed.route_to(arguments):
                called.batch, is_used_up = handed.batch, isinstance(handed.loader, Iterator)
                called.route, called.loader = (
                    route,
                    chain([handed.batch], handed.loader) if is_used_up else handed.loader,
                )
                break
        self._calls += 1
        if self._calls == MAX_CALLS:
            self._on_found(called)
        self._output = StandInOutput(partial(self._on_found, called))
        return self._output

    def _backward(self, original: Method, loss: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if self._called is None or self._output is None:
            return original(loss, *args, **kwargs)
        return self._on_found(replace(self._called, read_loss=loss_reader(self._output, loss)))


def _accepts(model: Any, args: Any, kwargs: Any) -> bool:
    """A call that does not match the signature is really made, so that the script fails as it would in training."""
    try:
        inspect.signature(models.forward_of(model)).bind(model, *args, **kwargs)
    except TypeError:
        return False
    return True


def _user_line() -> str:
    return innermost_line(reversed(list(walk_stack(sys._getframe()))), prefer_user_code=True) or "the training loop"
