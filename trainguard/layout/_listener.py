"""Raises the findings of the public helpers. A guarded run can decide whether a contract's finding stops the call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from trainguard.core.facts.setup import Setup
from trainguard.core.findings import Finding
from trainguard.core.settings import Settings
from trainguard.engine.rule_set import RuleSet
from trainguard.render.text import error_for

Listener = Callable[[Any], bool]
"""Returns True to raise the fact as an error. Otherwise it has handled the fact, and the call continues."""

_listeners: list[Listener] = []  # Not a context variable: backward passes and replicas run in other threads.


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def report_fact(fact: Any, cause: BaseException | None = None) -> None:
    if not _listeners or _listeners[-1](fact):
        raise_for(fact, cause)


def raise_for(fact: Any, cause: BaseException | None = None) -> None:
    """Judge one fact, and raise `TrainGuardError` for its errors. Returns if there are none."""
    results = RuleSet(Settings()).judge(fact, Setup())
    if errors := [result for result in results if isinstance(result, Finding) and result.severity == "error"]:
        raise error_for(errors) from cause
