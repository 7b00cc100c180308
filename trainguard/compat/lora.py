"""What merging adds to the matrix of a LoRA layer (peft 0.17 to 0.22). It calls none of the layer's code."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn


class Factors(NamedTuple):
    """Merging adds `scale * b @ a`."""

    a: Any
    b: Any
    scale: float


def plain_lora_layers(model: nn.Module, adapter: str) -> Iterator[tuple[Any, Factors]]:
    """The base weight and LoRA factors of each linear layer, except in variants that merge differently, like DoRA."""
    for module in model.modules():
        kind, state, parts = type(module), vars(module), module._modules
        if not (kind.__module__.startswith("peft.tuners.lora.") and kind.__name__.startswith("Linear")):
            continue
        first: Any = parts.get("lora_A")
        second: Any = parts.get("lora_B")
        base: Any = parts.get("base_layer")
        is_plain = not (state.get("lora_variant") or state.get("merged_adapters") or state.get("_disable_adapters"))
        if is_plain and first is not None and adapter in first and "weight" in base._parameters:
            a, b = (factor[adapter]._parameters.get("weight") for factor in (first, second))
            if type(a) is type(b) is nn.Parameter and a.ndim == b.ndim == 2 and len(a) == b.shape[1] > 0:
                a, b = (b.detach().T, a.detach().T) if state.get("fan_in_fan_out") else (a.detach(), b.detach())
                yield base._parameters["weight"], Factors(a, b, float(state["scaling"][adapter]))
