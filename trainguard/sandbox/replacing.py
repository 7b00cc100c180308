"""Replaces functions and classes under every name that a module has given them."""

import sys
from collections.abc import Callable, Iterable, Mapping
from functools import update_wrapper
from types import FunctionType, ModuleType
from typing import Any

Replacements = dict[Any, Callable[..., Any]]
"""For each original, the function to call instead. It gets the original as its first argument."""
_CAN_BE_SUBCLASSED = 1 << 10
_WITH_CLASSES = ("tempfile", "glob", "pathlib")
"""Their classes keep file functions as attributes or as default arguments."""


class Replacement:
    """Replaces a function. Like a built-in one, it does not become a method in a class."""

    def __init__(self, original: Any, instead: Callable[..., Any]) -> None:
        update_wrapper(self, original, updated=())
        self._original, self._instead = original, instead

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._instead(self._original, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __reduce__(self) -> str:
        return str(self._original.__qualname__)


class _ReplacedClass(type):
    """The metaclass of a class that replaces a native one. Calling it gives an instance of the original."""

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return (vars(cls).get("_replacement") or super().__call__)(*args, **kwargs)

    def __instancecheck__(cls, instance: Any) -> bool:
        return cls.__subclasscheck__(type(instance))

    def __subclasscheck__(cls, kind: type) -> bool:
        own = vars(cls).get("_replacement")
        return issubclass(kind, own.__wrapped__) if own else super().__subclasscheck__(kind)


def _stand_in(original: Any, instead: Callable[..., Any]) -> Any:
    replacement = Replacement(original, instead)
    if not isinstance(original, type):
        return replacement
    bases = (original,) if original.__flags__ & _CAN_BE_SUBCLASSED else ()
    return _ReplacedClass(original.__name__, bases, {"_replacement": replacement, "__module__": original.__module__})


def rebind(replacements: Replacements, modules: Iterable[str] | None = None) -> None:
    """In all modules that are loaded, or in the given ones. Later imports get the new names from these."""
    new = {id(original): _stand_in(original, instead) for original, instead in replacements.items()}
    for name in list(sys.modules if modules is None else modules):
        module = sys.modules.get(name)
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


def _rebind_in_class(kind: type, new: Mapping[int, Any]) -> None:
    for key, value in list(vars(kind).items()):
        if id(function := getattr(value, "__func__", value)) in new:
            setattr(kind, key, new[id(function)])
        elif isinstance(value, FunctionType) and value.__defaults__:
            value.__defaults__ = tuple(new.get(id(each), each) for each in value.__defaults__)
