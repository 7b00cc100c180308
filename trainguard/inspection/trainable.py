"""Compares a model's trainable parameters with what the run's optimizers hold."""

from collections.abc import Iterable
from math import prod
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from trainguard.compat import models
from trainguard.compat.optimizers import is_plain_optimizer
from trainguard.compat.peft_ import adapter_configs
from trainguard.compat.torch_ import gradient_flow
from trainguard.facts.update import AllFrozen, OptimizerGap


def optimizers_in(candidates: Iterable[Any]) -> list[Any]:
    """The optimizers among the candidates and in their lists and dicts, and those that they wrap."""
    found: dict[int, Any] = {}
    pending = list(candidates)
    while pending:
        value = pending.pop()
        items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
        for item in items:
            if not isinstance(item, Optimizer):
                break  # A collection of optimizers holds nothing else, and a list of data rows may be long.
            if id(item) not in found:
                found[id(item)] = item
                pending.extend(vars(item).values())
    return list(found.values())


def held_tensors(optimizers: Iterable[Any]) -> dict[int, Tensor]:
    groups = [group for optimizer in optimizers for group in getattr(optimizer, "param_groups", ())]
    return {id(tensor): tensor for group in groups for tensor in group["params"]}


def all_frozen(model: nn.Module, optimizers: list[Any]) -> AllFrozen | None:
    parameters = list(model.parameters())
    if any(tensor.requires_grad for tensor in (*parameters, *held_tensors(optimizers).values())):
        return None
    idle = tuple(name for name, config, _ in adapter_configs(model) if getattr(config, "inference_mode", False))
    return AllFrozen(len(parameters), idle)


def optimizer_gap(model: nn.Module, optimizers: list[Any]) -> OptimizerGap | str | None:
    """What the optimizers miss, or the reason why that cannot be told."""
    held = held_tensors(optimizers)
    parameters = dict(model.named_parameters())
    trainable = {name: p for name, p in parameters.items() if p.requires_grad}
    missed = {name: p for name, p in trainable.items() if id(p) not in held and not gradient_flow.steps_in_backward(p)}
    if not missed:
        return None
    own = set(map(id, parameters.values()))
    strays = [tensor for key, tensor in held.items() if key not in own]
    direct = all(map(is_plain_optimizer, optimizers))
    if strays and (not direct or models.is_sharded(model) or not all(isinstance(t, nn.Parameter) for t in strays)):
        return "the optimizer holds tensors of its own, which may stand for the model's parameters"
    strays = [tensor for tensor in strays if tensor.requires_grad]
    shapes = set(map(models.full_shape, parameters.values()))
    return OptimizerGap(
        missed=tuple(missed),
        missed_values=_values(missed.values()),
        trainable=len(trainable),
        trainable_values=_values(trainable.values()),
        strays=len(strays),
        trains_others=any(tuple(tensor.shape) not in shapes for tensor in strays),
    )


def uses_checkpointing(model: nn.Module) -> bool:
    return any(vars(module).get("gradient_checkpointing") is True for module in model.modules())


def _values(parameters: Iterable[Tensor]) -> int:
    return sum(prod(models.full_shape(parameter)) for parameter in parameters)
