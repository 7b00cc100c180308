"""The one way to patch a method of an instance or a class, or a function of a module."""

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from trainguard.compat.hook_lookup import note_failed_patch

_ABSENT = object()
_undone_but_wrapped: dict[int, tuple[Any, Any]] = {}
"""Wrappers that were undone while a later wrapper still wrapped them, each with what it had replaced."""


class Patcher:
    def __init__(self) -> None:
        self._patches: dict[tuple[int, str], tuple[Any, Any, Any]] = {}
        """For each target: its owner, the owner's previous value, and the patched value."""
        self.is_on = True
        """Other code may have kept a wrapper or wrapped it again. After `undo`, a wrapper only calls the original."""

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> bool:
        """Route `owner.name(...)` through `around(original, ...)`. False if there is no such function.

        The target must be listed in `hook_points.py`, through which a missing one makes the report incomplete.
        """
        if (id(owner), name) in self._patches:
            return True
        if getattr(owner, name, None) is None or not hasattr(owner, "__dict__"):
            note_failed_patch(owner, name)
            return False
        if isinstance(owner, type | ModuleType):
            self.set(owner, name, self._function(inspect.getattr_static(owner, name), around))
        else:
            self.set(owner, name, PatchedMethod(self, owner, name, around))
            vars(owner).setdefault("__getstate__", functools.partial(_state_without_patches, owner))
        return True

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._patches[id(owner), name] = owner, vars(owner).get(name, _ABSENT), value
        _store(owner, name, value)

    def update(self, owner: Any, values: Mapping[str, Any]) -> None:
        """For names that were found by looking at the owner, and so cannot be missing."""
        for name, value in values.items():
            if (id(owner), name) not in self._patches:
                self.set(owner, name, value)

    def undo(self) -> None:
        """Also drops the wrappers, which refer to this patcher and would keep their owners in a reference cycle."""
        patches, self._patches, self.is_on = self._patches, {}, False
        for (_, name), (owner, previous, value) in patches.items():
            if vars(owner).get(name) is value:
                while id(previous) in _undone_but_wrapped:
                    previous = _undone_but_wrapped.pop(id(previous))[1]
                _store(owner, name, previous)
            elif isinstance(owner, type | ModuleType):
                _undone_but_wrapped[id(value)] = value, previous
            if isinstance(value, PatchedMethod) and not any(
                issubclass(type(each), PatchedMethod) for each in vars(owner).values()
            ):
                vars(owner).pop("__getstate__", None)

    def __enter__(self) -> "Patcher":
        return self

    def __exit__(self, *exception: Any) -> None:
        self.undo()

    def _function(self, found: Any, around: Callable[..., Any]) -> Any:
        original = found.__func__ if isinstance(found, classmethod | staticmethod) else found

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs) if self.is_on else original(*args, **kwargs)

        return type(found)(wrapper) if isinstance(found, classmethod | staticmethod) else wrapper


class PatchedMethod:
    """A wrapper on one instance. It looks the class's method up at each call, so later patches of the class count."""

    # The call is a closure, since each attribute of an object with a `__getattr__` is slow to read.
    __slots__ = ("__call__", "_name", "_owner", "previous")

    def __init__(self, patcher: Patcher, owner: Any, name: str, around: Callable[..., Any]) -> None:
        previous = original = found = vars(owner).get(name, _ABSENT)

        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal found, original
            if previous is _ABSENT and (now := getattr(type(owner), name)) is not found:
                original, found = now.__get__(owner), now
            return around(original, *args, **kwargs) if patcher.is_on else original(*args, **kwargs)

        self.__call__, self._owner, self._name, self.previous = call, owner, name, previous

    @property
    def __wrapped__(self) -> Any:
        return _unpatched(self._owner, self._name, self.previous)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.__wrapped__,)


class _WeakPatchedMethod(PatchedMethod):
    __slots__ = ()

    def __init__(self, patcher: Patcher, owner: Any, name: str, around: Callable[..., Any]) -> None:
        alive, previous = weakref.ref(owner), vars(owner).get(name, _ABSENT)

        def call(*args: Any, **kwargs: Any) -> Any:
            original = _unpatched(alive(), name, previous)
            return around(original, *args, **kwargs) if patcher.is_on else original(*args, **kwargs)

        self.__call__, self._owner, self._name, self.previous = call, alive, name, previous

    @property
    def __wrapped__(self) -> Any:
        return _unpatched(self._owner(), self._name, self.previous)


class WeakPatcher(Patcher):
    """For methods that stay wrapped as long as their instance lives, which `del` must still free at once.

    After `undo` the wrappers stay in place, and only call the originals.
    """

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> bool:
        if getattr(owner, name, None) is None:
            note_failed_patch(owner, name)
            return False
        alive = weakref.ref(owner)
        vars(owner)[name] = _WeakPatchedMethod(self, owner, name, around)
        vars(owner)["__getstate__"] = lambda: _state_without_patches(alive())
        return True


def _unpatched(owner: Any, name: str, previous: Any) -> Any:
    return getattr(type(owner), name).__get__(owner) if previous is _ABSENT else previous


def _store(owner: Any, name: str, value: Any) -> None:
    """Bypasses an instance's `__setattr__`, which may refuse or forward the assignment."""
    if not isinstance(owner, type):
        vars(owner).pop(name) if value is _ABSENT else vars(owner).update({name: value})
    elif value is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def _state_without_patches(owner: Any) -> Any:
    """`copy` and `pickle` ask the instance for its state, so a copy gets methods that are bound to the copy."""
    kind: Any = type(owner)
    state = kind.__getstate__(owner)
    if not isinstance(state, dict):
        return state
    plain = {}
    for name, value in state.items():
        while isinstance(value, PatchedMethod):
            value = value.previous
        if value is not _ABSENT and name != "__getstate__":
            plain[name] = value
    return plain
