"""Guards all processes of a program through environment variables, and reports afterwards if none trained.

Each Python process of the program imports this at startup, so it imports only the standard library.
"""

import atexit
import json
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from trainguard.core.masking import masked
from trainguard.core.project import CONFIG
from trainguard.runtime import loop_guards, startup
from trainguard.runtime.autopatch import GUARDED, AutoGuard
from trainguard.runtime.inference_program import TRAINS, WATCHED

# DeepSpeed's launcher passes only the variables that begin with PYTHON, and a few others, on to other machines.
_VARIABLE = "PYTHON_TRAINGUARD_RUN"
_STARTED, _PROBLEM, _HINT = "started", "problem", "hint"
_inherited: list[AutoGuard] = []

_NO_PYTHON = (
    "the command started no Python (3.11 or newer) that loads trainguard on this machine. If it starts Python in a "
    "container, on another machine, with -I or -E, or with a new PYTHONPATH, put `trainguard run` directly before that "
    "Python command"
)
_NO_TRAINING = (
    "on this machine, the program neither built a Trainer nor trained a model from accelerator.prepare. "
    "For a plain PyTorch loop, add a trainguard.LoopGuard"
)
_NOT_BEGUN = "training did not begin. To look for other faults in the config, use `trainguard check`"
_NO_MODEL = (
    "on this machine, the program neither built a Trainer, nor trained, nor called a PyTorch model that it loaded. "
    "To watch another model's inference, pass it to trainguard.watch"
)


class Notes:
    """What the processes of one program have done, stored as files in a folder. It covers this machine only."""

    def __init__(self, folder: str, outer: str | None = None) -> None:
        """`outer` is the folder of an enclosing `trainguard run`."""
        self.folder, self.outer, self._folder = folder, outer, Path(folder)

    def add(self, text: str) -> None:
        """`text` is `_STARTED`, `GUARDED`, `WATCHED`, `TRAINS`, or why a Trainer or a loop is not guarded."""
        with suppress(OSError):
            (self._folder / (text if text in (_STARTED, GUARDED, WATCHED, TRAINS) else _PROBLEM)).write_text(
                text, "utf-8", errors="replace"
            )

    def set_hint(self, text: str) -> None:
        """A likely mistake in the command line, which is printed only if nothing gets guarded."""
        with suppress(OSError):
            (self._folder / _HINT).write_text(text, "utf-8", errors="replace")

    def finish(self, *, quietly: bool = False) -> None:
        """The program has ended. Prints why nothing was guarded, if that is so."""
        if (reason := self._why_nothing_was_guarded()) is None:
            if self.outer is not None:
                Notes(self.outer).add(GUARDED)
        elif (has_hint := (self._folder / _HINT).exists()) or not quietly:
            with suppress(OSError, ValueError):  # The program may have closed the stream.
                if has_hint:
                    hint = (self._folder / _HINT).read_text("utf-8")
                    reason = hint if quietly or reason in (_NO_MODEL, _NOT_BEGUN) else f"{reason}. {hint}"
                print(f"trainguard guarded nothing: {masked(reason)}.", file=sys.stderr)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _why_nothing_was_guarded(self) -> str | None:
        if (self._folder / GUARDED).exists() or not self._folder.is_dir():
            return None
        if (self._folder / _PROBLEM).exists():
            return (self._folder / _PROBLEM).read_text("utf-8")
        if os.environ.get(CONFIG) and (self._folder / _STARTED).exists():
            return _NOT_BEGUN
        if (self._folder / TRAINS).exists():
            return _NO_TRAINING
        if (self._folder / WATCHED).exists():
            return None
        return _NO_MODEL if (self._folder / _STARTED).exists() else _NO_PYTHON


def guard_programs(settings: dict[str, Any], *, in_this_process: bool, hint: str = "") -> Notes:
    """Changes `os.environ` permanently. With `in_this_process`, the Python that replaces this one calls `finish`."""
    notes = Notes(tempfile.mkdtemp(prefix="trainguard-"), _given()[0] if _VARIABLE in os.environ else None)
    if hint:
        notes.set_hint(hint)
    os.environ[_VARIABLE] = quote(json.dumps([notes.folder, notes.outer, settings, in_this_process and os.getpid()]))
    startup.put_on_path(os.environ)
    return notes


def start_child() -> None:
    if _VARIABLE in os.environ:
        folder, outer, settings, finisher = _given()
        notes = Notes(folder, outer)
        notes.add(_STARTED)
        loop_guards.is_under_run = True
        _inherited.append(AutoGuard(notes.add, notes.add, **settings))
        atexit.register(_end_child, notes, finisher)  # The first to be registered runs last.


def drop_inherited_guard() -> None:
    """For a trainguard command that is started by a guarded program."""
    while _inherited:
        _inherited.pop().close()


def _given() -> Any:
    return json.loads(unquote(os.environ[_VARIABLE]))


def _end_child(notes: Notes, finisher: int) -> None:
    uncaught = getattr(sys, "last_value", None)  # Python sets it when it prints an uncaught exception.
    for guard in _inherited:
        guard.end_loop(uncaught)
        guard.inference.end(uncaught)
    if os.getpid() == finisher:
        notes.finish(quietly=uncaught is not None)
