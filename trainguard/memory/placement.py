"""A `device_map` in a counted step: which device holds each weight, and the moves of tensors between devices.

An offloaded layer counts from its forward pass until the backward pass is done with it. Under bitsandbytes, and for
trained layers under TRL's default map, nothing is offloaded, because the job could not run that way. If the number of
GPUs is unknown, one is assumed, and the finding is a warning at most.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from accelerate.utils import convert_file_size_to_int
from torch import Tensor, nn

from trainguard.checks.run.facts.memory import Deployment, LoadOptions
from trainguard.compat import models
from trainguard.compat.peft_ import adapter_configs
from trainguard.compat.torch_.tensors import tree_map_only, without_dispatch
from trainguard.compat.transformers_.placing import infer_device_map
from trainguard.memory.counting import Counted, Counting, block_of, empty
from trainguard.memory.fit import usable
from trainguard.memory.ledger import HOST
from trainguard.probes.fake_weights import replace_tensors

STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
_FILLED_SHARE = 0.9
"""Transformers fills this share of a single GPU, and of each under bitsandbytes."""
_UNLIMITED_BYTES = 1 << 50


class Placement:
    """Create it once the model's counted weights have their dtypes, and call `add_moves` once its kernels are set."""

    def __init__(self, model: nn.Module, options: LoadOptions, deployment: Deployment) -> None:
        self._model, self._ledger = model, Counting.current.ledger
        self._base = model.get_submodule(options.prefix) if options.prefix else models.without_adapters(model)
        self._devices: dict[str, int] = {}
        self.cannot_offload = False
        """The map would offload weights that the job needs on a GPU, so they are counted on the last GPU."""
        self.untrained = 0
        """The bytes of offloaded weights that the job means to train."""
        if deployment.is_one_gpu_process:
            self._choose(options, deployment)
        self._ledger.is_spread |= any(self._devices.values())
        for part, device in self._parts():
            for tensor in (*part.parameters(), *part.buffers()):
                if (block := block_of(tensor)) is not None:
                    self._ledger.devices[block.number] = device
        for parameter in model.parameters() if HOST in self._devices.values() else ():
            if parameter.requires_grad and self._device_of(parameter) == HOST:
                self.untrained += self._size(parameter)
                parameter.requires_grad_(False)

    def _choose(self, options: LoadOptions, deployment: Deployment) -> None:
        given = options.device_map
        if isinstance(given, str) and given in STRATEGIES and (budgets := self._budgets(options, deployment)):
            self._devices = {name: _index(place) for name, place in self._infer(given, budgets).items()}
            offloaded = [part for part, device in self._parts() if device == HOST]
            trains_them = any(each.requires_grad for part in offloaded for each in part.parameters())
            if offloaded and (deployment.bits or (options.is_default and trains_them)):
                self.cannot_offload, last = True, max(key for key in budgets if isinstance(key, int))
                self._devices = {name: last if device == HOST else device for name, device in self._devices.items()}
        elif isinstance(given, dict) and (len(set(map(str, given.values()))) > 1 or "disk" in given.values()):
            self._devices = {name: _index(place) for name, place in given.items()}  # Trainer moves any other model.

    def _budgets(self, options: LoadOptions, deployment: Deployment) -> dict[Any, int]:
        """Empty where neither the GPUs nor `max_memory` are known."""
        held, budgets = self._ledger.held(), dict[Any, int]()
        held[0] -= sum(map(self._size, self._model.parameters()))  # They have yet to be placed.
        for key, size in dict(options.max_memory or {}).items():
            budgets[int(key) if str(key).isdecimal() else key] = convert_file_size_to_int(size)
        if not budgets and deployment.gpus and (deployment.knows_gpus or options.is_default):
            share = _FILLED_SHARE if len(deployment.gpus) == 1 else 1
            free = (max(usable(size) - held[index], 0) for index, size in enumerate(deployment.gpus))
            budgets = {index: int(share * size) for index, size in enumerate(free)} | {"cpu": _UNLIMITED_BYTES}
        if not any(isinstance(key, int) for key in budgets):
            return {}
        return {key: int(size * (_FILLED_SHARE if deployment.bits else 1)) for key, size in budgets.items()}

    def _infer(self, strategy: str, budgets: dict[Any, int]) -> dict[str, Any]:
        """Uses meta tensors of the weights' sizes. Adapters are added after loading, so they do not count."""
        is_adapted, originals = any(adapter_configs(self._model)), {}

        def of_its_size(tensor: Tensor) -> Tensor:
            size = 0 if is_adapted and tensor.requires_grad else self._size(tensor)
            with without_dispatch():
                made = nn.Parameter(torch.empty(size, dtype=torch.uint8, device="meta"), requires_grad=False)
            originals[id(made)] = tensor
            return made

        replace_tensors(self._base, of_its_size)
        try:
            return infer_device_map(self._base, strategy, dict(budgets))
        finally:
            replace_tensors(self._base, lambda tensor: originals[id(tensor)])

    def _parts(self) -> Iterator[tuple[nn.Module, int]]:
        """Outer modules come first. An entry for a single tensor is ignored."""
        modules = dict(self._base.named_modules(remove_duplicate=False))
        names = sorted(self._devices.keys() & modules.keys(), key=lambda name: (len(name), name))
        return ((modules[name], self._devices[name]) for name in names)

    def _device_of(self, tensor: Tensor) -> int:
        return 0 if (block := block_of(tensor)) is None else self._ledger.devices[block.number]

    def _size(self, tensor: Tensor) -> int:
        return 0 if (block := block_of(tensor)) is None else self._ledger.sizes[block.number]

    def add_moves(self) -> None:
        """Like accelerate's hooks: inputs go to a module's GPU, and the model's outputs return to the first."""
        if set(self._devices.values()) <= {0}:
            return
        main = next((device for device in self._devices.values() if device != HOST), 0)
        for part in self._base.modules():
            if names := [name for name, each in part.named_parameters(recurse=False) if self._device_of(each) == HOST]:
                part.forward = partial(_with_weights_on, main, part, names, part.forward)
        for part, device in self._parts():
            part.forward = partial(_with_inputs_on, main if device == HOST else device, part.forward)
        self._base.forward = partial(_with_outputs_on, 0, self._base.forward)


def _index(place: Any) -> int:
    if isinstance(place, int):
        return place
    return HOST if str(place) in ("cpu", "disk") else torch.device(place).index or 0


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Counted, device: int) -> Tensor:
        ctx.source = Counting.current.ledger.devices[tensor.block.number]
        return _empty_on(device, tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _empty_on(ctx.source, gradient), None


def _empty_on(device: int, like: Tensor) -> Tensor:
    Counting.current.ledger.device = device
    return empty(like.shape, like.dtype)


def _moved(device: int, value: Any) -> Any:
    devices = Counting.current.ledger.devices
    return tree_map_only(
        Counted, lambda each: each if devices[each.block.number] == device else _Move.apply(each, device), value
    )


def _with_inputs_on(device: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _moved(device, (args, kwargs))
    Counting.current.ledger.device = device
    return forward(*args, **kwargs)


def _with_outputs_on(device: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _moved(device, forward(*args, **kwargs))


def _with_weights_on(
    device: int, module: Any, names: list[str], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Offloaded weights are loaded for each call. Autograd keeps those that the backward pass needs."""
    offloaded = {name: module._parameters[name] for name in names}
    module._parameters.update({name: _empty_on(device, each) for name, each in offloaded.items()})
    try:
        return forward(*args, **kwargs)
    finally:
        module._parameters.update(offloaded)
