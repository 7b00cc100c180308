"""Traces a forward pass to find out where the modules without gradients lie in the model.

An unused pooler or head is a dead end. A detached block lies before modules that train. There are two signs of that:

- Its output, cut off from the graph, is the input of a module that trains.
- It is a layer of a stack, and a later layer that trains gets a new hidden state of the same shape. That is how a
  detached residual branch looks. Heads in a list do not: they change the shape, or share one input.

No tensor is kept alive, and nothing is read from the device.
"""

import re
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from trainguard.checks.update.readers.gradients import NamedParameters
from trainguard.compat import models
from trainguard.compat.torch_.tensors import is_plain, tensors_in
from trainguard.tracing.hooks import Hook

_OUTERMOST_LAYER = re.compile(r".*?\.\d+(?=\.)")


class IdleModuleTrace:
    """A module is idle if none of its trainable parameters has had a gradient. Modules are named by their paths."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.bugs: list[Exception] = []
        self._ran: set[str] = set()
        self._layers: set[str] = set()
        """The idle modules that consist of other modules, and keep the shape of their input."""
        self._before_trained: set[str] = set()
        self._outputs = WeakIdKeyDictionary()
        """For the storage of an output in the current pass: the idle module that returned it."""
        self._layer_inputs: dict[str, tuple[weakref.ref[Tensor], torch.Size]] = {}

    def install(self, hooks: ExitStack, parameters: NamedParameters, idle: NamedParameters) -> None:
        """Call it before a pass, and close `hooks` after it."""
        allowed = models.hookable(self._model)
        modules = {path: module for path, module in self._model.named_modules() if module in allowed}
        idle_paths, trained_paths = _split_paths(parameters, idle)
        self._outputs.clear()
        self._layer_inputs.clear()
        for path in {_parent(name) for name, _ in idle} & modules.keys():
            hooks.push(modules[path].register_forward_pre_hook(self._hook(self._note_run, path)))
        for path in idle_paths & modules.keys():
            # It comes first, as another hook may detach the output.
            hook = self._hook(self._after_idle, path)
            hooks.push(modules[path].register_forward_hook(hook, prepend=True, with_kwargs=True))
        for path in trained_paths & modules.keys() if idle_paths else ():
            hooks.push(modules[path].register_forward_pre_hook(self._hook(self._enter_trained, path), with_kwargs=True))

    def has_run(self, parameter: str) -> bool:
        return _parent(parameter) in self._ran

    def idle_layers(self, parameters: NamedParameters, idle: NamedParameters) -> tuple[str, ...]:
        """The layers of a stack in which every parameter is idle, and has run."""
        unused = {name for name, _ in idle if self.has_run(name)}
        layers = {match[0] for name in unused if (match := _OUTERMOST_LAYER.match(name))} & self._layers
        return tuple(sorted(layers - _paths(name for name, _ in parameters if name not in unused)))

    def detached_blocks(self, parameters: NamedParameters, idle: NamedParameters) -> tuple[str, ...]:
        """The outermost idle modules that lie before trained ones, and in which a weight matrix has run."""
        matrices = (name for name, p in idle if name.endswith(".weight") and len(models.full_shape(p)) > 1)
        blocks = self._before_trained & _split_paths(parameters, idle)[0] & _paths(filter(self.has_run, matrices))
        return tuple(sorted(path for path in blocks if blocks.isdisjoint(_paths([path]))))

    def _hook(self, method: Any, path: str) -> Hook:
        return Hook(partial(method, path), self.bugs)

    def _note_run(self, path: str, module: nn.Module, args: Any) -> None:
        self._ran.add(path)

    def _after_idle(self, path: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        given, result = _first_tensor((args, kwargs)), _first_tensor(output)
        if result is None or not result.is_floating_point():
            return
        if given is not None and given.shape == result.shape:
            if any(True for _ in module.children()):
                self._layers.add(path)
            if path.rpartition(".")[2].isdigit():
                self._layer_inputs[path] = weakref.ref(given), given.shape
        # With gradients enabled, an output outside the graph only shows that this part of the module is frozen.
        is_frozen = torch.is_grad_enabled() and not result.requires_grad
        if not is_frozen and (storage := _storage(result)) is not None and storage is not _storage(given):
            self._outputs[storage] = path

    def _enter_trained(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if (given := _first_tensor((args, kwargs))) is None:
            return
        is_outside_graph = torch.is_grad_enabled() and not given.requires_grad
        if is_outside_graph and (storage := _storage(given)) is not None and storage in self._outputs:
            self._before_trained.add(self._outputs[storage])
        for layer, (its_input, shape) in self._layer_inputs.items():
            if _parent(layer) == _parent(path) and given.shape == shape and given is not its_input():
                self._before_trained.add(layer)


def _split_paths(parameters: NamedParameters, idle: NamedParameters) -> tuple[set[str], set[str]]:
    """The paths of the idle modules, and of the modules that contain a parameter which has had a gradient."""
    names = {name for name, _ in idle}
    trained = _paths(name for name, _ in parameters if name not in names)
    return _paths(names) - trained, trained


def _paths(names: Iterable[str]) -> set[str]:
    """The paths of all modules that contain these parameters or modules, except for the model itself."""
    return {name[:end] for name in names for end, character in enumerate(name) if character == "."}


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _storage(tensor: Any) -> torch.UntypedStorage | None:
    """A detached tensor and a view share it with the original."""
    return tensor.untyped_storage() if is_plain(tensor) else None


def _first_tensor(value: Any) -> Tensor | None:
    return next((tensor for tensor in tensors_in(value, 3) if not tensor.is_nested), None)
