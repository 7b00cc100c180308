"""Decides whether a model can be called with the columns of a batch as keyword arguments."""

import inspect
from collections.abc import Collection

from torch import nn

from trainguard.compat.models import forward_of, without_adapters


def accepted(model: nn.Module, columns: Collection[str]) -> list[str]:
    """The columns that the model's `forward` accepts. A dotted key names a tensor in a tuple or a nested mapping."""
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in _parameters(without_adapters(model)))
    names = _names(model)
    return [key for key in columns if key in names or (takes_any and "." not in key)]


def why_not_callable(model: nn.Module, columns: Collection[str]) -> str | None:
    """The reason, or None if the columns provide the inputs of the model's `forward`."""
    for each in _parameters(without_adapters(model)):
        if _is_named(each) and each.default is each.empty and each.name not in columns:
            return f"trainguard does not know what to pass as `{each.name}`, as the batch has no tensor of that name"
    names = _names(model)
    if not accepted(model, columns) or (names and names.isdisjoint(columns)):
        return "trainguard does not know how to call it, as no tensor of the batch is named like one of its arguments"
    return None


def _names(model: nn.Module) -> set[str]:
    return {each.name for owner in (model, without_adapters(model)) for each in _parameters(owner) if _is_named(each)}


def _parameters(model: nn.Module) -> list[inspect.Parameter]:
    return list(inspect.signature(forward_of(model)).parameters.values())[1:]


def _is_named(parameter: inspect.Parameter) -> bool:
    return parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
