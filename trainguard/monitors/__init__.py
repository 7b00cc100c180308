"""Observers watch a training run for one family of facts each. A file here that defines one is found by itself."""

import pkgutil
from collections import defaultdict
from importlib import import_module
from typing import TYPE_CHECKING, Any

from trainguard.engine.errors import internal_error
from trainguard.findings import TrainGuardError
from trainguard.monitors.base import Monitor, Run

if TYPE_CHECKING:
    from trainguard.runtime.guard import Guard

_EVENTS = [name for name, member in vars(Monitor).items() if callable(member) and not name.startswith("_")]


class Monitors:
    def __init__(self, guard: "Guard") -> None:
        self._guard = guard
        self.attached = False
        self._listeners: dict[str, list[Any]] = defaultdict(list)

    def attach(self, run: Run) -> None:
        self.attached = True
        for module in pkgutil.iter_modules(__path__, f"{__name__}."):
            import_module(module.name)
        for kind in sorted(Monitor.__subclasses__(), key=lambda kind: kind.__name__):
            if self._guard.judge.readers(*kind.facts):
                with self._guard.contained(kind.__name__.lower()):
                    observer = kind(self._guard, run)
                    for event in _EVENTS:
                        if getattr(kind, event) is not getattr(Monitor, event):
                            self._listeners[event].append(getattr(observer, event))

    def send(self, event: str, *args: Any) -> None:
        for listener in self._listeners[event]:
            try:
                listener(*args)
            except TrainGuardError:
                raise
            except Exception as error:
                self._turn_off(listener.__self__, error)

    def close(self) -> None:
        self.send("close")
        self._listeners.clear()

    def _turn_off(self, observer: Monitor, error: Exception) -> None:
        for event, listeners in self._listeners.items():
            if event != "close":
                self._listeners[event] = [other for other in listeners if other.__self__ is not observer]
        for rule in self._guard.judge.readers(*observer.facts):
            self._guard.feed(internal_error(rule, error))
