"""Lets a deep weightless model run as fast as a shallow one.

On fake tensors a layer's result is only a shape, so layers of the same build, given the same shapes, need run once.
"""

from collections.abc import Callable, Hashable
from typing import Any

from torch import nn

from trainguard.tracing.views import tensors_in

DEEP = 8


def fold_repeated_layers(module: nn.Module) -> None:
    """Inside a sandbox: the first and the last layer of a stack stay, and those between give way to the first alike."""
    if isinstance(module, nn.ModuleList | nn.Sequential) and len(module) > DEEP:
        representatives: dict[Hashable, nn.Module] = {}
        for name, layer in list(module._modules.items())[1:-1]:
            if layer is not None and layer._modules and (build := _build(layer)) is not None:
                module._modules[name] = representatives.setdefault(build, layer)
        for layer in representatives.values():
            vars(layer)["forward"] = _once_a_shape(layer.forward)
    for child in module.children():
        fold_repeated_layers(child)


def _build(layer: nn.Module) -> Hashable | None:
    """None for a layer with a table of its own, whose every lookup has to be seen."""
    parts = []
    for part in layer.modules():
        if isinstance(part, nn.Embedding):
            return None
        switches = [(key, value) for key, value in vars(part).items() if value is None or type(value) in (bool, str)]
        weights = [(weight.shape, weight.requires_grad) for weight in part._parameters.values() if weight is not None]
        parts.append((type(part), *switches, *weights))
    return tuple(parts)


def _once_a_shape(forward: Callable[..., Any]) -> Callable[..., Any]:
    results: dict[Hashable, Any] = {}

    def remembering(*args: Any, **kwargs: Any) -> Any:
        shapes = tuple((tensor.shape, tensor.stride(), tensor.requires_grad) for tensor in tensors_in((args, kwargs)))
        if shapes not in results:
            results[shapes] = forward(*args, **kwargs)
        return results[shapes]

    return remembering
