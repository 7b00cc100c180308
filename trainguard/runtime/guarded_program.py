"""Guards a program in all its processes, through its environment, and tells afterwards if none of them trained.

Every Python of the program imports this as it starts, so it imports only the standard library.
"""

import atexit
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from trainguard.runtime import startup
from trainguard.runtime.autopatch import GUARDED, AutoGuard

# DeepSpeed's launcher passes only the variables that begin with PYTHON, and a few others, on to other machines.
_VARIABLE = "PYTHON_TRAINGUARD_RUN"
_STARTED, _PROBLEM = "started", "problem"
_inherited: list[AutoGuard] = []

_NO_PYTHON = (
    "the command started no Python of 3.11 or newer that reads PYTHONPATH on this machine. If it starts one in a "
    "container, on another machine, or with -I, -E or a PYTHONPATH of its own, put `trainguard run` in front of that"
)
_NO_TRAINING = (
    "on this machine, the program neither built a Trainer nor trained a model that accelerate had prepared. "
    "A plain PyTorch loop needs a trainguard.LoopGuard"
)


class Notes:
    """What the processes of one program have done, as files in a folder. Other machines do not have that."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)

    def add(self, text: str) -> None:
        """`text` is what has happened, or else why a Trainer or a loop is not guarded."""
        with suppress(OSError):
            (self._folder / (text if text in (_STARTED, GUARDED) else _PROBLEM)).write_text(text, errors="replace")

    def why_nothing_was_guarded(self) -> str | None:
        if (self._folder / GUARDED).exists() or not self._folder.is_dir():
            return None
        if (self._folder / _PROBLEM).exists():
            return (self._folder / _PROBLEM).read_text()
        return _NO_TRAINING if (self._folder / _STARTED).exists() else _NO_PYTHON


@contextmanager
def guarding_children(settings: dict[str, Any]) -> Iterator[Notes]:
    """Sets this process's environment for good."""
    with tempfile.TemporaryDirectory(prefix="trainguard-", ignore_cleanup_errors=True) as folder:
        outer = os.environ.get(_VARIABLE)
        os.environ[_VARIABLE] = quote(json.dumps([folder, settings]))
        startup.put_on_path(os.environ)
        try:
            yield Notes(folder)
        finally:
            if outer and Notes(folder).why_nothing_was_guarded() is None:
                Notes(json.loads(unquote(outer))[0]).add(GUARDED)


def guard_this_process(settings: dict[str, Any], notes: Notes) -> AutoGuard:
    notes.add(_STARTED)
    return AutoGuard(notes.add, **settings)


def start_child() -> None:
    if (given := os.environ.get(_VARIABLE)) is not None:
        folder, settings = json.loads(unquote(given))
        _inherited.append(guard_this_process(settings, Notes(folder)))
        atexit.register(_end_child)


def drop_inherited_guard() -> None:
    """For a command of trainguard's own within a guarded program."""
    while _inherited:
        _inherited.pop().close()


def _end_child() -> None:
    for guard in _inherited:
        guard.end_loop(getattr(sys, "last_value", None))  # Python sets that as it prints an uncaught exception.
