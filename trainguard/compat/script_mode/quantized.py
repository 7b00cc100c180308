"""Gives an unquantized model's layers the classes that bitsandbytes would, as QLoRA scripts pick targets by class."""

import importlib.util
from functools import partial
from typing import Any
from weakref import WeakSet

from torch import nn
from transformers.pytorch_utils import Conv1D

_AS_IN_LINEAR = ("forward", "to", "_save_to_state_dict", "_load_from_state_dict")


class QuantizedLayers:
    def __init__(self) -> None:
        self._layers: WeakSet[nn.Module] = WeakSet()

    def imitate(self, model: Any, quantization: Any) -> None:
        """`quantization` is a `BitsAndBytesConfig` or a dict of its values. The layers still compute as `nn.Linear`."""
        value = quantization.get if isinstance(quantization, dict) else lambda name: getattr(quantization, name, None)
        if not (value("load_in_4bit") or value("load_in_8bit")) or not importlib.util.find_spec("bitsandbytes"):
            return
        import bitsandbytes

        kind = bitsandbytes.nn.Linear4bit if value("load_in_4bit") else bitsandbytes.nn.Linear8bitLt
        skipped = value("llm_int8_skip_modules")
        last_owner = list(dict(model.named_parameters()))[-1].rpartition(".")[0]
        for name, layer in list(model.named_modules()):
            if skipped is None:  # Transformers then leaves out the head.
                is_skipped = layer is model.get_output_embeddings() or name == last_owner
            else:
                is_skipped = any(f".{each}." in f".{name}." for each in skipped)
            if is_skipped or type(layer) not in (nn.Linear, Conv1D):
                continue
            if type(layer) is Conv1D:
                layer.in_features, layer.out_features = layer.weight.shape
                layer.weight = nn.Parameter(layer.weight.detach().T.contiguous(), layer.weight.requires_grad)
            vars(layer).update({each: partial(getattr(nn.Linear, each), layer) for each in _AS_IN_LINEAR})
            layer.__class__ = kind
            self._layers.add(layer)

    def restore(self) -> None:
        for layer in self._layers:
            layer.__class__ = nn.Linear
            for name in _AS_IN_LINEAR:
                vars(layer).pop(name, None)
