"""Follows a script to the first training pass of its own loop, which is not run."""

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
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
from torch.utils.data import DataLoader

from trainguard.compat import models
from trainguard.compat.patcher import Patcher
from trainguard.compat.script_mode.models import keep_batches_on_host
from trainguard.compat.torch_.tensors import tensors_in
from trainguard.core.settings import Settings
from trainguard.inspection.setup import TrainingObjects
from trainguard.inspection.source import causes, innermost_line
from trainguard.preflight.loops.route import Handed, Route
from trainguard.preflight.loops.stand_in import StandInOutput, loss_reader
from trainguard.runtime.loop import LoopGuard
from trainguard.runtime.prepared import loop_among, tokenizer_of

Method = Callable[..., Any]
MOST_CALLS = 3
"""A script may try its model before the loop. After so many calls without a backward pass, the last is checked."""


@dataclass
class FoundLoop:
    run: TrainingObjects
    tokenizer: Any
    settings: Settings | None = None
    """Those of the script's own guard."""
    place: str = "the training loop"
    arguments: dict[str, Any] = field(default_factory=dict)
    """Of its first call of the model. Empty if the loader has raised before that."""
    positional: tuple[str, ...] = ()
    loader: Any = None
    batch: Any = None
    route: Route | None = None
    """If the arguments were parts of that batch, which came from that loader."""
    read_loss: Callable[[Any], Any] | None = None
    """Takes the loss from the model's output, if that is all that the loop trains on."""
    prepared: list[Any] = field(default_factory=list)
    """All that the script's accelerators have prepared."""


class LoopSearch:
    """`on_found` checks the loop, and ends the script. No loop is looked for once the script `has_trainer`."""

    def __init__(self, patcher: Patcher, on_found: Callable[[FoundLoop], NoReturn], has_trainer: Method) -> None:
        self._on_found, self._has_trainer = on_found, has_trainer
        self._watching = ExitStack()
        self._loop: FoundLoop | None = None
        self._prepared: list[Any] = []
        self._handed: dict[int, Handed] = {}
        self._output: StandInOutput | None = None
        self._calls, self._is_over = 0, False
        self._called: FoundLoop | None = None
        self._failed: tuple[Exception, FoundLoop] | None = None
        patcher.wrap(LoopGuard, "__init__", self._guard)
        patcher.wrap(LoopGuard, "watch", lambda original, guard, /, loader: self._batches(loader, loader))
        for kind in (DataLoaderShard, DataLoaderDispatcher):
            patcher.wrap(kind, "__iter__", lambda original, loader: self._batches(loader, original(loader)))

    def note_prepared(self, accelerator: Any, parts: list[Any]) -> None:
        self._prepared += parts
        is_guarded = self._loop is not None and self._loop.settings is not None
        if not is_guarded and (run := loop_among(accelerator, self._prepared)) is not None:
            self._watch(FoundLoop(run, tokenizer_of(part for part in self._prepared if isinstance(part, DataLoader))))

    def end_at_call(self) -> None:
        """Ends the script if its loop has called the model, with a loss that is not known."""
        if self._called is not None:
            self._on_found(self._called)

    def loop_behind(self, error: BaseException | None) -> FoundLoop | None:
        """The loop, if this is what its loader has raised."""
        return self._failed[1] if self._failed and any(cause is self._failed[0] for cause in causes(error)) else None

    def stop(self) -> None:
        """Gives the model and torch their own methods back."""
        self._is_over = True
        self._watching.close()

    def _guard(self, original: Method, guard: LoopGuard, /, *args: Any, **kwargs: Any) -> None:
        original(guard, *args, **kwargs)
        self._watch(FoundLoop(guard._run, guard._tokenizer, guard._settings))

    def _watch(self, loop: FoundLoop) -> None:
        if self._is_over or self._called is not None:
            return
        self._watching.close()
        self._loop, loop.prepared = loop, self._prepared
        patcher = self._watching.enter_context(Patcher())
        self._watching.enter_context(torch.compiler.set_stance("force_eager"))
        keep_batches_on_host(patcher)
        patcher.wrap(torch.Tensor, "backward", self._backward)
        for name in ("_call_impl", "forward"):
            patcher.wrap(models.unwrapped(loop.run.model), name, partial(self._call, loop))

    def _batches(self, loader: Any, batches: Iterable[Any]) -> Iterator[Any]:
        try:
            for batch in batches:
                self._handed[id(loader)] = Handed(loader, batch)
                yield batch
        except Exception as error:
            is_new = self._failed is None or self._failed[0] is not error  # A watched loader may wrap a prepared one.
            if is_new and self._loop is not None and torch.is_grad_enabled() and not self._has_trainer():
                self._failed = error, replace(self._loop, loader=loader, place=_line())
            raise

    def _call(self, loop: FoundLoop, original: Method, /, *args: Any, **kwargs: Any) -> Any:
        model = models.unwrapped(loop.run.model)
        if self._has_trainer() or not torch.is_grad_enabled() or not _takes(model, args, kwargs):
            return original(*args, **kwargs)
        if any(tensor.is_meta for tensor in tensors_in([args, kwargs])):
            raise RuntimeError("the model is called with a tensor on the meta device")
        names = list(models.named_arguments(model, args, {}))
        names += [f"argument {number}" for number in range(len(names), len(args))]
        arguments = dict(zip(names, args, strict=True)) | kwargs
        self._called = called = replace(loop, place=_line(), arguments=arguments, positional=tuple(names))
        for handed in self._handed.values():
            if route := handed.route_to(arguments):
                called.batch, is_used_up = handed.batch, isinstance(handed.loader, Iterator)
                called.route, called.loader = (
                    route,
                    chain([handed.batch], handed.loader) if is_used_up else handed.loader,
                )
                break
        self._calls += 1
        if self._calls == MOST_CALLS:
            self._on_found(called)
        self._output = StandInOutput(partial(self._on_found, called))
        return self._output

    def _backward(self, original: Method, loss: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if self._called is None or self._output is None:
            return original(loss, *args, **kwargs)
        return self._on_found(replace(self._called, read_loss=loss_reader(self._output, loss)))


def _takes(model: Any, args: Any, kwargs: Any) -> bool:
    """A call that does not fit is made, so that the script fails as it will in the run."""
    try:
        inspect.signature(models.forward_of(model)).bind(model, *args, **kwargs)
    except TypeError:
        return False
    return True


def _line() -> str:
    return innermost_line(reversed(list(walk_stack(sys._getframe()))), prefer_user_code=True) or "the training loop"
