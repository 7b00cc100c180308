"""Sets up a process for its view: the worker that runs the check, and each Python that it starts."""

import gc
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, NoReturn

from trainguard.isolation import CHECK_VARIABLE, landlock
from trainguard.runtime import startup
from trainguard.sandbox import inside, native, originals, overlay, programs, raw, redirect, seccomp, windows
from trainguard.sandbox.copy_tree import CopyTree
from trainguard.sandbox.link_tree import LinkTree
from trainguard.sandbox.replacing import rebind
from trainguard.sandbox.session import POLL_SECONDS, Session
from trainguard.sandbox.tree import Tree

MAY_START = "start"
"""A file in the shared folder, which a worker that has no pipe waits for."""
_START_SECONDS = 60
_IN_A_TREE = {"HF_HUB_DISABLE_XET": "1", "HF_HUB_ENABLE_HF_TRANSFER": "0", "CUDA_CACHE_DISABLE": "1"}
"""These would write from native code by absolute paths."""


class View(Enum):
    OVERLAY = auto()
    WATCHED_LINK_TREE = auto()
    LINK_TREE = auto()
    COPY_TREE = auto()
    INHERITED = auto()
    """For a check within a check."""

    @property
    def is_watched(self) -> bool:
        """Whether the supervisor is asked before each system call that would change a file."""
        return self in (View.OVERLAY, View.WATCHED_LINK_TREE)


@dataclass(frozen=True)
class Task:
    job: Callable[[Any], object]
    result: Any
    view: View


def command(task: Task, session: Session, descriptor: int | None = None) -> list[str]:
    """The command that starts a worker in a new Python. `descriptor` is its pipe."""
    file = Path(session.scratch, "task")
    file.write_bytes(pickle.dumps(sys.path) + pickle.dumps((task, session)))
    load = "import pickle, sys; file = open(sys.argv[1], 'rb'); sys.path[:] = pickle.load(file)"
    code = f"{load}; from {__name__} import main; main(file, {descriptor})"
    return [sys.executable, "-P", "-X", f"utf8={sys.flags.utf8_mode}", "-c", code, str(file)]


def main(file: IO[bytes], descriptor: int | None) -> NoReturn:
    with file:
        task, session = pickle.load(file)
    if descriptor is None:
        _work_without_pipe(task, replace(session, worker=os.getpid()))
    os.set_inheritable(descriptor, False)
    work(task, session, Connection(descriptor))


def work(task: Task, session: Session, pipe: Connection) -> NoReturn:
    gc.freeze()  # Finalisers of the supervisor's garbage would close its files and stop its workers.
    pipe.recv()
    try:
        session = _enter(task.view, replace(session, worker=os.getpid()), pipe)
    except OSError as error:
        pipe.send(error)
        os._exit(1)
    inside.this.session, inside.this.result, inside.this.pipe = session, task.result, pipe
    signal.signal(signal.SIGURG, inside.on_refusal)
    _run(task, session)


def _work_without_pipe(task: Task, session: Session) -> NoReturn:
    deadline = time.monotonic() + _START_SECONDS
    while not Path(session.shared, MAY_START).exists():
        if time.monotonic() > deadline:
            os._exit(1)
        time.sleep(POLL_SECONDS)
    if raw.IS_WINDOWS:
        windows.end_children_with_this_process()
    if task.view is not View.INHERITED:
        _create_tree(session)
    inside.this.session, inside.this.result = session, task.result
    threading.Thread(target=inside.watch_for_refusals, name="trainguard-refusals", daemon=True).start()
    _run(task, session)


def _run(task: Task, session: Session) -> NoReturn:
    try:
        if task.view is not View.INHERITED:
            os.environ.update({CHECK_VARIABLE: session.to_json(), "PYTHONDONTWRITEBYTECODE": "1"})
            startup.put_on_path(os.environ)
            _patch(session)
        task.job(task.result)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    inside.finish()


def join() -> None:
    """For a Python that the worker has started, directly or not."""
    session = inside.this.session = Session.from_json(os.environ[CHECK_VARIABLE])
    if not raw.mode_of(session.shared):
        os._exit(1)  # The check is over.
    _patch(session)


def _enter(view: View, session: Session, pipe: Connection) -> Session:
    covered = []
    if view is View.OVERLAY:
        originals.keep()
        covered = overlay.enter(session)
        session = replace(session, confines_programs=True)
    elif view is not View.INHERITED:
        _create_tree(session)
        streams = [f"/proc/self/fd/{number}" for number in (1, 2)]
        if landlock.version() >= 2 and landlock.restrict_writes(
            [session.scratch, *session.caches.folders, "/dev", "/proc", *streams]
        ):
            session = replace(session, confines_programs=view.is_watched)
    listener = seccomp.install(with_folders=session.has_link_tree) if view.is_watched else None
    pipe.send(covered)
    if listener is not None:
        with socket.socket(fileno=os.dup(pipe.fileno())) as channel:
            socket.send_fds(channel, [b"."], [listener])
        os.close(listener)
    pipe.recv()
    return session


def _tree(session: Session) -> Tree | None:
    kind = CopyTree if session.has_copy_tree else LinkTree if session.has_link_tree else None
    return kind(session.scratch, session.caches.folders) if kind else None


def _create_tree(session: Session) -> None:
    tree = _tree(session)
    assert tree is not None
    tempfile.tempdir = tree.create()
    os.environ.update(_IN_A_TREE | dict.fromkeys(programs.TEMPORARY, tempfile.tempdir))


def _patch(session: Session) -> None:
    sys.dont_write_bytecode = True
    tree = _tree(session)
    replacements = originals.replacements(tree)
    replacements |= (
        windows.replacements(session, tree) if raw.IS_WINDOWS and tree else programs.replacements(session, tree)
    )
    if tree is not None:
        replacements |= redirect.replacements(tree) | native.replacements(tree)
        redirect.forbid_other_writes(session)
    # Under an overlay, an original that some module has kept can do no harm, and the search for those is slow.
    rebind(replacements, ("os", "posix", "subprocess", "_posixsubprocess") if tree is None else None)
    if tree is not None:
        os.chdir(tree.cwd())
