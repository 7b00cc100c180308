"""Sets up a process for its view: the worker that runs the check, and each Python that it starts."""

import gc
import os
import pickle
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from multiprocessing.connection import Connection
from typing import IO, Any, NoReturn

from trainguard.isolation import landlock
from trainguard.runtime import startup
from trainguard.sandbox import inside, native, originals, overlay, programs, raw, redirect, seccomp
from trainguard.sandbox.caches import Caches
from trainguard.sandbox.effects import Effect
from trainguard.sandbox.link_tree import LinkTree
from trainguard.sandbox.replacing import rebind
from trainguard.sandbox.session import VARIABLE, Session

_IN_A_LINK_TREE = {"HF_HUB_DISABLE_XET": "1", "HF_HUB_ENABLE_HF_TRANSFER": "0", "CUDA_CACHE_DISABLE": "1"}
"""These would write from native code by absolute paths."""


class View(Enum):
    OVERLAY = auto()
    WATCHED_LINK_TREE = auto()
    LINK_TREE = auto()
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
    caches: Caches


def main(file: IO[bytes], descriptor: int) -> NoReturn:
    """The start of a worker that is a new Python."""
    with file:
        task, session = pickle.load(file)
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
    try:
        if task.view is not View.INHERITED:
            os.environ.update({VARIABLE: session.to_json(), "PYTHONDONTWRITEBYTECODE": "1"})
            startup.put_on_path(os.environ)
            _patch(session)
        task.job(task.result)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    inside.finish()


def join() -> None:
    """For a Python that the worker has started, directly or not."""
    session = inside.this.session = Session.from_json(os.environ[VARIABLE])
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
        _create_link_tree(session)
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


def _create_link_tree(session: Session) -> None:
    """Creates the link tree, and a temporary folder in it that native code can write to by its path."""
    tree = LinkTree(session.scratch, session.caches.folders)
    tree.create()
    temporary = tree.locate(tempfile.gettempdir(), Effect.MODIFY).actual
    tempfile.tempdir = os.environ["TMPDIR"] = f"{session.scratch}/tmp"  # The path of a socket must be short.
    raw.symlink(os.path.relpath(temporary, session.scratch), tempfile.tempdir)
    os.environ.update(_IN_A_LINK_TREE)


def _patch(session: Session) -> None:
    sys.dont_write_bytecode = True
    tree = LinkTree(session.scratch, session.caches.folders) if session.has_link_tree else None
    replacements = originals.replacements(tree) | programs.replacements(session, tree)
    if tree is not None:
        replacements |= redirect.replacements(tree) | native.replacements(tree)
        redirect.forbid_other_writes(session)
    # Under an overlay, an original that some module has kept can do no harm, and the search for those is slow.
    rebind(replacements, ("os", "posix", "subprocess", "_posixsubprocess") if tree is None else None)
    if tree is not None:
        os.chdir(tree.cwd())
