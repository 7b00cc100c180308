"""Keeps label masking in a custom loss from changing the model's inputs.

`labels = inputs["input_ids"]` inside `compute_loss` happens after any cloning in the collator. So the model gets a copy
of the ids in which any ignore index is replaced by the original id, and the loss code keeps its labels.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trainguard.checks.batch.facts import Alias
from trainguard.compat.torch_.tensors import is_plain, version
from trainguard.core.facts.batch import IGNORE, is_ids_key
from trainguard.inspection.batch import INTEGERS
from trainguard.tracing.hooks import Hook
from trainguard.tracing.mode import Trace
from trainguard.tracing.writes import WriteLog


@dataclass(slots=True)
class _Ids:
    key: str
    tensor: torch.Tensor
    shape: torch.Size
    unmasked: torch.Tensor
    version: int


class InputCloner:
    def __init__(self, fallback_location: str | None, emit: Callable[[Alias], Any]) -> None:
        self._fallback, self._emit = fallback_location, emit
        self._location: str | None = None
        self._watched: dict[int, _Ids] = {}
        self._clones: list[tuple[torch.Tensor, torch.Tensor, int]] = []
        self._rows: tuple[int, ...] = ()
        self._reported = False
        self._log: WriteLog | None = None
        self._trace: Trace | None = None
        self._first = True
        self._bugs: list[Exception] = []

    def hook(self, model: nn.Module, cleanup: ExitStack) -> None:
        cleanup.push(
            model.register_forward_pre_hook(Hook(self._before_model, self._bugs), with_kwargs=True, prepend=True)
        )
        cleanup.push(model.register_forward_hook(Hook(self._after_model, self._bugs), prepend=True))

    def begin(self, inputs: Any, rows: tuple[int, ...]) -> None:
        self._rows, self._reported = rows, False
        for key, ids in inputs.items() if isinstance(inputs, Mapping) else ():
            if is_ids_key(str(key)) and is_plain(ids) and ids.dtype in INTEGERS:
                self._watched[_storage(ids)] = _Ids(key, ids, ids.shape, _whole(ids).clone(), version(ids))
        if self._first and self._watched:  # Only a trace shows the line that masks, and it is too slow for every pass.
            self._first, self._log = False, WriteLog(within=[ids.tensor for ids in self._watched.values()])
            self._trace = Trace(self._log)
            self._trace.start()

    def end(self, *, report: bool = True) -> None:
        watched, self._watched, self._clones = self._watched, {}, []
        if self._trace is not None:
            self._trace.stop()
        for ids in watched.values() if report else ():
            self._is_masked(ids, at_model=False)
        self._log = self._trace = None
        if report and self._bugs:
            bug, self._bugs[:] = self._bugs[0], []
            raise bug

    def _before_model(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._watched:
            return None
        if args:
            args = (self._cloned(args[0]), *args[1:])
        return args, {key: self._cloned(value) if is_ids_key(key) else value for key, value in kwargs.items()}

    def _after_model(self, *_: Any) -> None:
        """Copy any in-place change that the model made to its ids back to the caller's tensor."""
        while self._clones:
            clone, original, before = self._clones.pop()
            if version(clone) != before and clone.shape == original.shape:
                original.copy_(clone)

    def _cloned(self, value: Any) -> Any:
        if not is_plain(value) or (ids := self._watched.get(_storage(value))) is None:
            return value
        if self._is_masked(ids, at_model=True):
            original = ids.unmasked.as_strided(value.shape, value.stride(), value.storage_offset())
            return torch.where(value == IGNORE, original, value)
        clone = value.clone()
        self._clones.append((clone, value, version(clone)))
        return clone

    def _is_masked(self, ids: _Ids, *, at_model: bool) -> bool:
        """Whether labels were masked in place. Other writes alone, such as MLM's corruption, are intentional."""
        if version(ids.tensor) == ids.version or ids.tensor.shape != ids.shape:  # Context parallelism cuts it in place.
            return False
        now = _whole(ids.tensor)
        changed = now != ids.unmasked
        if not bool((changed & (now == IGNORE)).any()):
            return False
        if not self._reported:
            self._reported = True
            writes = self._log.masking if self._log else []
            self._location = self._location or (writes[0].location if writes else self._fallback)
            outcome: Any = "rewritten" if bool((changed & (now != IGNORE)).any()) else "repaired"
            self._emit(Alias("labels", ids.key, outcome, self._location, self._rows, at_model))
        return True


def _storage(tensor: torch.Tensor) -> int:
    return id(tensor.untyped_storage())


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's memory from the start of its storage, so that any view of it can be recreated on a copy."""
    span = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((tensor.storage_offset() + span + 1 if tensor.numel() else 0,), (1,), 0)
