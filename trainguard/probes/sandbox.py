"""Runs a model so that nothing it does lasts.

A forward pass can change a model: BatchNorm counts, dynamic RoPE rescales, BigBird swaps its attention modules.
"""

import warnings
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from trainguard.compat.models import is_compiled
from trainguard.compat.torch_.tensors import FakeTensorMode, quiet_fakes
from trainguard.inspection.randomness import randomness_kept
from trainguard.probes.confinement import confined
from trainguard.probes.repeats import fold_repeated_layers

_DEPTH = 3
_CONTAINERS = frozenset({dict, OrderedDict, defaultdict, Counter, list, set, deque})


@contextmanager
def attributes_kept(owners: Iterable[Any]) -> Iterator[None]:
    """Put back the objects' attributes, the contents of their containers and the state of their generators."""
    containers: list[tuple[Any, Any]] = []
    generators: list[tuple[torch.Generator, torch.Tensor]] = []
    empty: list[Any] = []

    # A large model has a hundred thousand attributes, most of them empty tables of hooks.
    def remember(values: Iterable[Any], depth: int) -> None:
        for value in values:
            kind = type(value)
            if kind is torch.Generator:
                generators.append((value, value.get_state()))
            elif kind in _CONTAINERS and not value:
                empty.append(value)
            elif kind in _CONTAINERS:
                containers.append((value, value.copy()))
                if depth < _DEPTH and isinstance(value, dict):
                    remember(value.values(), depth + 1)

    remember([getattr(owner, "__dict__", None) for owner in owners], 0)
    try:
        yield
    finally:
        for container in filter(None, empty):
            container.clear()
        for container, content in containers:
            container.clear()
            (container.extend if isinstance(container, list | deque) else container.update)(content)
        for generator, state in generators:
            generator.set_state(state)


@contextmanager
def sandbox(model: nn.Module, *others: Any) -> Iterator[None]:
    """Inside, the model runs eagerly on copies of its buffers; afterwards it and `others` are as they were."""
    modules = list(model.modules())
    configs = {id(config): config for module in modules if (config := vars(module).get("config")) is not None}
    with ExitStack() as stack:
        stack.enter_context(randomness_kept())
        stack.enter_context(attributes_kept([*modules, *configs.values(), *others]))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        if is_compiled(model):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in modules:
            if isinstance(module, nn.Embedding):
                module.max_norm = None  # It rescales the rows that are looked up, in place.
            for name, buffer in module._buffers.items():
                if buffer is not None:
                    module._buffers[name] = buffer.clone()
        yield


@contextmanager
def side_pass(model: nn.Module, *others: Any, fake: bool) -> Iterator[None]:
    """A sandbox for a pass in training mode and without gradients, on fake weights or on protected real ones."""
    with sandbox(model, *others), torch.no_grad(), quiet_fakes(), nullcontext() if fake else confined(model):
        if fake:
            make_weights_fake(model)
        model.train()
        yield


def make_weights_fake(model: nn.Module) -> None:
    """Inside a sandbox: replace the weights by fake tensors, which have shapes and strides but take no memory.

    Everything else stays real, so ids, masks and positions keep their values all the way to the tables and the loss.
    """
    if not has_weights(model):
        fold_repeated_layers(model)
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    fakes: dict[int, Any] = {}

    def fake(tensor: torch.Tensor) -> Any:
        if id(tensor) not in fakes:
            device = "cpu" if tensor.is_meta else tensor.device
            with mode:
                empty = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
                is_weight = isinstance(tensor, nn.Parameter)
                fakes[id(tensor)] = (tensor, nn.Parameter(empty, tensor.requires_grad) if is_weight else empty)
        return fakes[id(tensor)][1]

    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                module._parameters[name] = fake(parameter)
        for name, buffer in module._buffers.items():
            if buffer is not None and buffer.is_meta:
                module._buffers[name] = fake(buffer)


def has_weights(model: nn.Module) -> bool:
    return not any(parameter.is_meta for parameter in model.parameters())


def device_of(model: nn.Module) -> torch.device:
    first = next(model.parameters(), None)
    return torch.device("cpu") if first is None or first.is_meta else first.device


def copy_to(batch: Any, device: torch.device) -> Any:
    """A copy of the batch that a model may do anything to."""
    if isinstance(batch, torch.Tensor):
        return batch.detach().to(device, copy=True)
    if hasattr(batch, "items"):
        return {key: copy_to(value, device) for key, value in batch.items()}
    return [copy_to(item, device) for item in batch] if type(batch) is list else batch
