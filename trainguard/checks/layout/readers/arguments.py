"""Whether a model can be called with the columns of a batch, by their names."""

import inspect
from collections.abc import Collection

from torch import nn

from trainguard.compat.models import forward_of, without_adapters


def accepted(model: nn.Module, columns: Collection[str]) -> list[str]:
    """Those that the model's `forward` takes. A dotted key is that of a tensor inside a tuple or a nested mapping."""
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in _parameters(without_adapters(model)))
    names = _names(model)
    return [key for key in columns if key in names or (takes_any and "." not in key)]


def why_not_callable(model: nn.Module, columns: Collection[str]) -> str | None:
    """None if the columns give the model's `forward` its inputs."""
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
