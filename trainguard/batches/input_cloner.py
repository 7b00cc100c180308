"""Keeps label masking in the user's own loss code out of the model's inputs.

`labels = inputs["input_ids"]` inside `compute_loss` comes after any cloning by the collator. So the model is handed
a copy of the ids, with any ignore index that was written into them taken out again, and the code keeps its labels.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from trainguard.compat.torch_.hooks import Hook
from trainguard.compat.torch_.tensors import leave_mode, version
from trainguard.facts.batch import IGNORE, Alias, is_ids_key
from trainguard.inspection.batch import INTEGERS
from trainguard.inspection.source import caller
from trainguard.tracing.writes import is_write, names_ignore


class _MaskingLine(TorchFunctionMode):
    """Notes the first line that writes labels into one of the watched tensors."""

    def __init__(self, storages: set[int]) -> None:
        super().__init__()
        self._storages = storages
        self.first: str | None = None
        self.masking: str | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and is_write(func, args) and _storage(args[0]) in self._storages:
            self.first = self.first or caller()
            if names_ignore([*args[1:], *kwargs.values()]):
                self.masking = self.masking or caller()
        return func(*args, **kwargs)


class InputCloner:
    def __init__(self, fallback_location: str | None, emit: Callable[[Alias], Any]) -> None:
        self._fallback, self._emit = fallback_location, emit
        self._location: str | None = None
        self._watched: dict[int, tuple[str, torch.Tensor, torch.Tensor, int]] = {}
        self._rows: tuple[int, ...] = ()
        self._reported = False
        self._line: _MaskingLine | None = None
        self._find_line = True

    def hook(self, model: nn.Module) -> list[Any]:
        return [
            model.register_forward_pre_hook(Hook(self._before_model), with_kwargs=True, prepend=True),
            model.register_forward_hook(Hook(self._after_model)),
        ]

    def begin(self, inputs: Any, rows: tuple[int, ...]) -> None:
        self._rows, self._reported = rows, False
        for key, ids in inputs.items() if isinstance(inputs, Mapping) else ():
            if is_ids_key(str(key)) and type(ids) is torch.Tensor and ids.dtype in INTEGERS:
                self._watched[_storage(ids)] = (key, ids, _whole(ids).clone(), version(ids))
        if self._find_line and self._watched:
            self._line = _MaskingLine(set(self._watched))
            self._line.__enter__()

    def _before_model(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if not self._watched:
            return None
        if self._line is not None:
            leave_mode(self._line)  # A compiled model must not see the mode.
        if args:
            args = (self._shielded(args[0]), *args[1:])
        return args, {key: self._shielded(value) if is_ids_key(key) else value for key, value in kwargs.items()}

    def _after_model(self, *_: Any) -> None:
        if self._line is not None:
            leave_mode(self._line)
            self._line.__enter__()

    def end(self, *, report: bool = True) -> None:
        watched, self._watched = self._watched, {}
        try:
            if self._line is not None:
                leave_mode(self._line)
                self._find_line = False
                self._location = self._location or self._line.masking
            for key, ids, pristine, before in watched.values():
                if report and version(ids) != before:
                    self._judge(key, _whole(ids), pristine)
        finally:
            self._line = None

    def _shielded(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or (entry := self._watched.get(_storage(value))) is None:
            return value
        key, ids, pristine, before = entry
        if version(ids) == before or not self._judge(key, _whole(ids), pristine):
            return value.clone()
        original = pristine.as_strided(value.shape, value.stride(), value.storage_offset())
        return torch.where(value == IGNORE, original, value)

    def _judge(self, key: str, now: torch.Tensor, pristine: torch.Tensor) -> bool:
        """Whether labels were masked in place. Other writes alone, such as MLM's corruption, are the code's own."""
        changed = now != pristine
        if not bool((changed & (now == IGNORE)).any()):
            return False
        if not self._reported:
            self._reported = True
            line = self._line and (self._line.masking or self._line.first)
            self._location = self._location or line or self._fallback
            rewritten = bool((changed & (now != IGNORE)).any())
            self._emit(Alias("labels", key, "rewritten" if rewritten else "repaired", self._location, self._rows))
        return True


def _storage(tensor: torch.Tensor) -> int:
    return id(tensor.untyped_storage())


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's memory from the start of its storage, so that any view of it can be laid over a copy."""
    end = tensor.storage_offset() + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return tensor.as_strided((end + 1 if tensor.numel() else 0,), (1,), 0)
