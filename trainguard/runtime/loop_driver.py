"""Follows a hand-written loop: its passes over loaders, and its calls of the model.

`LoopGuard`, `trainguard run` and `trainguard check` each subclass `LoopDriver`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch import nn

from trainguard.compat.for_loop import ForLoop
from trainguard.compat.patcher import Patcher
from trainguard.compat.torch_.loop_patches import wrap_model_call


@dataclass(eq=False)
class LoaderPass:
    """One iteration over a loader."""

    loader: Any
    iterate: Callable[[], Iterator[Any]]
    completed: bool = False
    """The loader was exhausted, or the loop left it with `break` or `return`."""
    body_raised: bool = False
    """The loop left it with an exception, which the driver never receives."""
    explain: Callable[[BaseException], None] | None = None
    """Called with that exception after the pass has ended, if the exception can be had."""


Pass = TypeVar("Pass", bound=LoaderPass)


class LoopDriver(ABC, Generic[Pass]):
    def __init__(self) -> None:
        self._passes: list[Pass] = []
        """Those that have begun and not ended, oldest first."""
        self._model_patcher = Patcher()

    def _follow(self, current: Pass) -> Iterator[Any]:
        """The iterator that the loop gets in place of the loader's."""
        for_loop = ForLoop()
        with self._around_pass(current):
            self._passes.append(current)
            try:
                yield from self._batches(current)
                current.completed = True
            except GeneratorExit:
                current.body_raised = for_loop.was_interrupted()
                current.completed = not current.body_raised
            finally:
                self._passes.remove(current)
        if current.body_raised and current.explain is not None:
            for_loop.on_exception(current.explain)

    def _watch_model(self, model: nn.Module, around: Callable[..., Any]) -> None:
        """Routes its calls through `around`, in place of any earlier model's, until `_model_patcher` is undone."""
        self._model_patcher.undo()
        self._model_patcher = Patcher()
        wrap_model_call(self._model_patcher, model, around)

    def _around_pass(self, current: Pass) -> AbstractContextManager[None]:
        """Entered before `current` is added to `_passes`, and left after its outcome is set and it is removed."""
        return nullcontext()

    @abstractmethod
    def _batches(self, current: Pass) -> Iterator[Any]:
        """Yields what `current.iterate()` yields."""
