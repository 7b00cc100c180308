"""Finds a loop's model, optimizer and tokenizer among what `accelerator.prepare` has returned, and around it."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from traceback import walk_stack
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch.optim import Optimizer

from trainguard.compat.frames import local_variables
from trainguard.compat.torch_.loader import loaders_in
from trainguard.inspection.setup import TrainingObjects
from trainguard.records.model import config_values

_CALLERS, _DEPTH, _MAX_PARTS = 8, 3, 64
_KINDS = ("ProcessorMixin", "PreTrainedTokenizerBase", "ImageProcessingMixin", "FeatureExtractionMixin")
"""A processor comes first, as it holds the others."""


def loop_among(accelerator: Any, prepared: list[Any]) -> TrainingObjects | None:
    """The first model that one of the optimizers trains. Sharding may hide that, so a single pair is accepted."""
    nets = [part for part in prepared if isinstance(part, nn.Module)]
    optimizers = [part for part in prepared if isinstance(part, Optimizer)]
    for optimizer in optimizers:
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for net in nets:
            if len(nets) == len(optimizers) == 1 or not held.isdisjoint(map(id, net.parameters())):
                return TrainingObjects(accelerator, net, optimizer, None)
    return None


def processor_of(loaders: Iterable[Any], model: nn.Module) -> Any | None:
    """The tokenizer or processor that the loaders use, or else the one among the callers' variables."""
    if (found := used_by(loaders, model)) is not None:
        return found
    frames = [frame for frame, _ in islice(walk_stack(sys._getframe()), _CALLERS)]
    scopes = [scope for frame in frames for scope in (local_variables(frame), frame.f_globals)]
    variables = [value for scope in scopes for value in list(scope.values())]
    owners = [scope["self"] for scope in scopes if "self" in scope]
    return _the_one([*variables, *(part for owner in owners for part in _parts(owner))], model)


def used_by(loaders: Iterable[Any], model: nn.Module) -> Any | None:
    """The tokenizer or processor that a collator holds, or else a dataset. None of their code is called."""
    bases = [base for loader in loaders for base in loaders_in(loader)]
    for holders in ([base.collate_fn for base in bases], [base.dataset for base in bases]):
        if (found := _the_one([part for holder in holders for part in _within(holder, _DEPTH)], model)) is not None:
            return found
    return None


def _the_one(values: list[Any], model: nn.Module) -> Any | None:
    """Of several that differ, only one that was loaded from the same place as the model is accepted."""
    kinds = {id(value): (value, kind) for value in values if (kind := _kind(type(value))) is not None}
    first = min((kind for _, kind in kinds.values()), default=None)
    found = [value for value, kind in kinds.values() if kind == first]
    if len(found) > 1:
        source = config_values(model).get("_name_or_path")
        found = [each for each in found if source and getattr(each, "__dict__", {}).get("name_or_path") == source]
    return found[0] if len(found) == 1 else None


def _kind(cls: type) -> int | None:
    names = {base.__name__ for base in cls.__mro__ if str(base.__module__).startswith("transformers.")}
    if (kind := next((number for number, name in enumerate(_KINDS) if name in names), None)) is not None:
        return kind
    return 1 if hasattr(cls, "convert_ids_to_tokens") else None


def _within(value: Any, depth: int) -> Iterator[Any]:
    yield value
    if depth and _kind(type(value)) is None:
        for part in _parts(value):
            yield from _within(part, depth - 1)


def _parts(value: Any) -> list[Any]:
    """What a function, or an object's attributes, refer to."""
    if type(value) is partial:
        return [value.func, *value.args, *value.keywords.values()]
    if type(value) is MethodType:
        return [value.__self__]
    if type(value) is FunctionType:
        parts = [*(value.__defaults__ or ()), *map(value.__globals__.get, value.__code__.co_names)]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                parts.append(cell.cell_contents)
        return parts
    if not issubclass(type(value), type | type(sys) | nn.Module):
        with suppress(AttributeError):
            return list(islice(object.__getattribute__(value, "__dict__").values(), _MAX_PARTS))
    return []
