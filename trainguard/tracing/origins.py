"""Follows a batch's integer columns through the operations that move, reshape or select their values."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from trainguard.compat.torch_.tensors import base_of, tensors_in
from trainguard.tracing.mode import Call, Listener

_KEEP_VALUES = {
    *("to", "cuda", "cpu", "pin_memory", "long", "int", "type", "type_as", "as_tensor", "contiguous", "clone"),
    *("detach", "view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "squeeze", "unsqueeze", "__get__"),
    *("t", "transpose", "permute", "expand", "expand_as", "repeat", "repeat_interleave", "roll", "flip", "pad"),
    *("cat", "concat", "stack", "split", "chunk", "unbind", "narrow", "select", "__getitem__", "masked_select"),
    *("index_select", "gather", "masked_fill", "where", "clamp", "clamp_min", "clip"),
}


class Origins(Listener):
    def __init__(self) -> None:
        self._keys = WeakIdKeyDictionary()

    def follow(self, columns: Mapping[str, torch.Tensor]) -> None:
        for key, tensor in columns.items():
            self._keys[tensor] = (*self._keys.get(tensor, ()), key)

    def of(self, tensor: Any) -> tuple[str, ...]:
        """The columns whose values the tensor may hold."""
        if isinstance(tensor, torch.Tensor) and tensor not in self._keys and (base := base_of(tensor)) is not None:
            return self._keys.get(base, ())  # The view may be older than the trace.
        return self._keys.get(tensor, ())

    def after(self, call: Call) -> None:
        if call.name not in _KEEP_VALUES:
            return
        sources = tensors_in(call.args if call.name == "where" else call.args[:1])
        if keys := tuple(dict.fromkeys(key for source in sources for key in self.of(source))):
            for result in tensors_in(call.result):
                self._keys[result] = keys
