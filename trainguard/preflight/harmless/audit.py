"""One audit hook for all listeners. Python calls it very often and cannot remove it, so no training process has one."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from trainguard.compat.patcher import Patcher

Listener = Callable[[str, tuple[Any, ...]], None]

_listeners: dict[str, list[tuple[Patcher, Listener]]] = {}


def listen(patcher: Patcher, events: Iterable[str], listener: Listener) -> None:
    """While the patcher is on."""
    if not _listeners:
        sys.addaudithook(_tell)
    for event in events:
        _listeners.setdefault(event, []).append((patcher, listener))


def _tell(event: str, args: tuple[Any, ...]) -> None:
    if event in _listeners:
        for patcher, listener in _listeners[event]:
            if patcher.is_on:
                listener(event, args)
