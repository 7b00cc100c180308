"""A process inside the view: the worker that runs the check, or a Python that it has started."""

import os
import pickle
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from threading import RLock
from typing import Any, NoReturn

from trainguard.sandbox import raw
from trainguard.sandbox.session import POLL_SECONDS, STARTED_AT, Refusal, Session, calling_line


@dataclass
class _Process:
    session: Session | None = None
    result: Any = None
    """The worker's job fills this in, and the supervisor gets it however the job ends."""
    pipe: Connection | None = None
    ending: RLock = field(default_factory=RLock)


this = _Process()


def session() -> Session:
    assert this.session is not None, "this process is not in a private view"
    return this.session


def is_worker() -> bool:
    return os.getpid() == session().worker


def send(message: Any) -> None:
    """Passes a message to the `on_message` of `supervisor.run`."""
    assert this.pipe is not None
    this.pipe.send_bytes(pickle.dumps(message))  # `send` would pass tensors through shared memory.


def refuse(action: str) -> NoReturn:
    """Ends the check at the calling line. `action` completes "the script was stopped, as it"."""
    session().refuse(Refusal(action, os.environ.get(STARTED_AT) or calling_line()))
    finish()


def finish() -> NoReturn:
    """Ends this process at once: no `finally`, `except` or `atexit` code of the script runs."""
    try:
        for stream in filter(None, (sys.stdout, sys.__stdout__, sys.stderr)):
            with suppress(Exception):  # The script may have closed or replaced it.
                stream.flush()
        if is_worker():
            this.ending.acquire()
            _write_result()
            _kill_descendants()
    finally:
        os._exit(0 if is_worker() else 1)


def on_refusal(*_: Any) -> None:
    """The worker's handler for the signal by which another process reports a refusal."""
    if is_worker() and session().refusal() is not None:
        finish()


def watch_for_refusals() -> None:
    """Runs in a thread of the worker, on systems without that signal."""
    while True:
        time.sleep(POLL_SECONDS)
        on_refusal()


def _write_result() -> None:
    refusal = session().refusal()
    if refusal is not None and refusal.where is None:  # Native code has made the call, and may have raised by now.
        refusal = refusal._replace(where=calling_line(sys.exception()))
    content = pickle.dumps((this.result, refusal))
    with raw.open_file(f"{session().shared}/draft", "wb") as file:
        file.write(content)
    raw.rename(f"{session().shared}/draft", f"{session().shared}/result")


def _kill_descendants() -> None:
    """The supervisor kills the process group. Launchers such as torchrun put their workers into other groups."""
    import psutil

    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
