"""Replaces methods of classes and functions of modules for a while."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_INHERITED = object()


class Patcher:
    def __init__(self) -> None:
        self._patcher: dict[tuple[Any, str], tuple[Any, Any]] = {}
        self._is_on = True

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Route `owner.name(...)` through `around(original, ...)`, if there is such a function."""
        found = inspect.getattr_static(owner, name, None)
        if found is None or (owner, name) in self._patcher:
            return
        original = found.__func__ if isinstance(found, classmethod) else found

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            # Someone may have kept the wrapper, or wrapped it in turn.
            return around(original, *args, **kwargs) if self._is_on else original(*args, **kwargs)

        swapped = classmethod(wrapper) if isinstance(found, classmethod) else wrapper
        self._patcher[owner, name] = vars(owner).get(name, _INHERITED), swapped
        setattr(owner, name, swapped)

    def undo(self) -> None:
        self._is_on = False
        for (owner, name), (previous, swapped) in self._patcher.items():
            if vars(owner).get(name) is not swapped:
                continue
            if previous is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, previous)

    @contextmanager
    def lifted(self) -> Iterator[None]:
        self.undo()
        try:
            yield
        finally:
            self._is_on = True
            for (owner, name), (previous, swapped) in self._patcher.items():
                if vars(owner).get(name, _INHERITED) is previous:
                    setattr(owner, name, swapped)
