"""Tells `trainguard run` of the program's own `LoopGuard`s, whose loops it leaves alone."""

from collections.abc import Callable
from typing import Any

listeners: list[Callable[[Any], None]] = []
is_under_run = False
"""Then the program is a job, whose end is certain to follow its loop unless it is killed."""


def note(accelerator: Any) -> None:
    for listener in listeners:
        listener(accelerator)
