"""Detects an out-of-range label as it enters a fused loss, whose kernel would read out of bounds."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from traceback import walk_stack
from typing import Any

import torch

from trainguard.compat.ownership import is_user_defined
from trainguard.compat.torch_.tensors import is_plain, tensors_in
from trainguard.core.facts.forward import IndexOutOfRange
from trainguard.tracing.mode import Call, Listener

_APPLY = vars(torch.autograd.Function)["apply"].__func__.__code__
_Callback = Callable[[IndexOutOfRange], Any]


class FusedLabelTrace(Listener):
    """An `autograd.Function` is not a torch operation, so it is found on the stack of the first operation it calls.

    `prove` returns whether to replace the label, so that the pass can continue until the ranks next synchronize.
    `suspect` gets a label that is passed to a custom function, which may handle it correctly.
    """

    def __init__(self, candidates: list[IndexOutOfRange], prove: _Callback, suspect: _Callback) -> None:
        self._candidates, self._prove, self._suspect = candidates, prove, suspect
        self._inspected: Any = None

    def before(self, call: Call) -> None:
        if torch.is_grad_enabled():
            return
        frame = next((frame for frame, _ in walk_stack(sys._getframe()) if frame.f_code is _APPLY), None)
        if frame is not None and (arguments := frame.f_locals["args"]) is not self._inspected:
            self._inspected = arguments
            self._inspect(frame.f_locals["cls"], arguments)

    def _inspect(self, function: type, arguments: tuple[Any, ...]) -> None:
        if function.__module__.startswith(("torch.", "deepspeed.")):  # Checkpointing, which runs any code.
            return
        tensors = tensors_in(arguments)
        options = (each for value in arguments for each in (value.values() if isinstance(value, Mapping) else [value]))
        numbers = {each for each in options if type(each) is int}  # Among them is its `ignore_index`.
        for candidate in self._candidates:
            if candidate.value in numbers or not any(candidate.limit in each.shape for each in tensors):
                continue
            for labels in (each for each in tensors if is_plain(each) and each.dtype is torch.int64):
                if not (labels == candidate.value).any():
                    continue
                if is_user_defined(function):
                    self._suspect(candidate)
                elif self._prove(replace(candidate, proven=True)):
                    labels.masked_fill_((labels >= candidate.limit) | (labels == candidate.value), 0)
