"""Calls a user's collator or data set so that it does not remember the call.

Such code keeps generators and counters in attributes, closures and globals, where a copy would not reach them.
"""

import copy
import functools
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, MethodWrapperType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from transformers import Trainer

from trainguard.inspection.randomness import randomness_kept

_DEPTH = 8
_WIDTH = 256
"""A larger container or array holds data. A container's own entries are still put back, but not looked into."""
_OBJECTS = 50_000
_LIBRARIES = {"torch", "numpy", "transformers", "datasets", "trl", "peft", "accelerate", "trainguard"}
_ATOMS = (str, bytes, int, float, type(None), ModuleType, torch.nn.Module, Trainer)


class IrreversibleError(Exception):
    """The code holds state that cannot be put back."""


@contextmanager
def user_state_kept(*roots: Any) -> Iterator[None]:
    undo: list[Callable[[], Any]] = []
    seen: dict[int, Any] = {}
    queue = deque((root, 0) for root in roots)
    while queue:
        value, depth = queue.popleft()
        if isinstance(value, _ATOMS) or id(value) in seen or depth > _DEPTH:
            continue
        if len(seen) > _OBJECTS:
            raise IrreversibleError("too many objects")
        seen[id(value)] = value
        queue.extend((child, depth + 1) for child in _remember(value, undo))
    try:
        with randomness_kept():
            yield
    finally:
        for step in undo:
            step()


def _remember(value: Any, undo: list[Callable[[], Any]]) -> list[Any]:
    """Add the means to put the value back, and return what it refers to."""

    def later(function: Callable[..., Any], *args: Any) -> None:
        undo.append(functools.partial(function, *args))

    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        later(value.setstate, value.getstate())
    elif isinstance(value, torch.Generator):
        later(value.set_state, value.get_state())
    elif isinstance(value, np.random.RandomState):
        later(value.set_state, value.get_state(legacy=False))
    elif isinstance(value, np.random.Generator):
        later(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif isinstance(value, torch.Tensor):
        if value.numel() <= _WIDTH and not value.requires_grad:
            before, version = value.clone(), value.is_inference() or value._version
            later(lambda: value.is_inference() or value._version == version or value.copy_(before))
    elif isinstance(value, np.ndarray):
        if value.size <= _WIDTH and value.flags.writeable:
            later(np.copyto, value, value.copy())
    elif isinstance(value, dict | list | set | deque | tuple):
        if not isinstance(value, tuple) and type(value).__module__ in ("builtins", "collections"):
            later(_refill, value, copy.copy(value))
        return list(value.values() if isinstance(value, dict) else value) if len(value) <= _WIDTH else []
    elif isinstance(value, Iterator):
        raise IrreversibleError("an iterator")
    elif isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    elif isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    elif isinstance(value, BuiltinMethodType | MethodWrapperType):
        return [value.__self__]
    elif isinstance(value, FunctionType):
        return [] if _is_library(value) else _remember_function(value, later)
    elif isinstance(value, type):
        if not _is_library(value):
            members = {name: member for name, member in vars(value).items() if not name.startswith("_abc")}
            later(_reset_class, value, members)
            return [*members.values(), *value.__bases__]
    elif isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    elif isinstance(value, SimpleNamespace) or _package(type(value)) not in sys.stdlib_module_names:
        return [getattr(value, "__dict__", None), type(value)]
    return []


def _remember_function(function: FunctionType, later: Callable[..., None]) -> list[Any]:
    names = {name: function.__globals__[name] for name in _names(function.__code__) if name in function.__globals__}
    later(function.__globals__.update, names)
    children = [*names.values(), vars(function), function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        try:
            children.append(cell.cell_contents)
        except ValueError:
            continue  # Not assigned yet.
        later(setattr, cell, "cell_contents", cell.cell_contents)
    return children


def _reset_class(kind: type, members: dict[str, Any]) -> None:
    for name, member in members.items():
        if not name.startswith("__") and vars(kind).get(name) is not member:
            setattr(kind, name, member)


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _refill(container: Any, content: Any) -> None:
    now, then = (container.values(), content.values()) if isinstance(container, dict) else (container, content)
    if len(now) != len(then) or any(a is not b for a, b in zip(now, then, strict=True)):
        container.clear()
        (container.extend if isinstance(container, list | deque) else container.update)(content)


def _package(definition: Any) -> str:
    return str(definition.__module__).partition(".")[0]


def _is_library(definition: Any) -> bool:
    return _package(definition) in _LIBRARIES or _package(definition) in sys.stdlib_module_names
