"""Lets a guarded run decide whether a contract's finding stops the call."""

from collections.abc import Callable
from typing import Any

from trainguard.layout._raising import raise_for

Listener = Callable[[Any], bool]
"""Returns True to have the fact raised. Otherwise it has dealt with the fact, and the call goes on."""

_listeners: list[Listener] = []  # Not a context variable: backward passes and replicas run in other threads.


class Listening:
    """Removable, like a hook's handle."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        _listeners.append(listener)

    def remove(self) -> None:
        _listeners.remove(self._listener)


def tell(fact: Any, cause: BaseException | None = None) -> None:
    if not _listeners or _listeners[-1](fact):
        raise_for(fact, cause)
