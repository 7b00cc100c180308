"""Replaces functions and classes under every name that a module has given them."""

import sys
from collections.abc import Callable, Mapping
from functools import update_wrapper
from types import FunctionType, ModuleType
from typing import Any

Replacements = dict[Any, Callable[..., Any]]
"""For each original, the function to call instead. It gets the original as its first argument."""
_WITH_CLASSES = ("tempfile", "glob", "pathlib")
"""Their classes keep file functions as attributes or as default arguments."""


class Replacement:
    """Stands for a built-in function or for a class. Like them, it does not become a method in a class."""

    def __init__(self, original: Any, instead: Callable[..., Any]) -> None:
        update_wrapper(self, original, updated=())
        self._original, self._instead = original, instead

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._instead(self._original, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __reduce__(self) -> str:
        return str(self._original.__qualname__)

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, self._original)

    def __subclasscheck__(self, kind: type) -> bool:
        return issubclass(kind, self._original)

    def __mro_entries__(self, bases: Any) -> tuple[type]:
        return (self._original,)

    def __or__(self, other: Any) -> Any:
        return self._original | getattr(other, "_original", other)

    def __ror__(self, other: Any) -> Any:
        return other | self._original


def rebind(replacements: Replacements) -> None:
    """In all modules that are loaded. Later imports get the new names from these."""
    new = {id(original): Replacement(original, instead) for original, instead in replacements.items()}
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and name != "trainguard.sandbox.raw":
            values = object.__getattribute__(module, "__dict__")
            if name not in _WITH_CLASSES and new.keys().isdisjoint(map(id, list(values.values()))):
                continue
            for key, value in list(values.items()):
                if id(value) in new:
                    values[key] = new[id(value)]
                elif type(value) is set and key.startswith("supports_"):  # `os.supports_dir_fd` and the like.
                    value |= {new[id(each)] for each in value if id(each) in new}
                elif name in _WITH_CLASSES and issubclass(type(value), type):
                    _rebind_in_class(value, new)


def _rebind_in_class(kind: type, new: Mapping[int, Replacement]) -> None:
    for key, value in list(vars(kind).items()):
        if id(function := getattr(value, "__func__", value)) in new:
            setattr(kind, key, new[id(function)])
        elif isinstance(value, FunctionType) and value.__defaults__:
            value.__defaults__ = tuple(new.get(id(each), each) for each in value.__defaults__)
