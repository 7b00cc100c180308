"""Starts a worker process in a private view, answers its system calls, and removes all that it leaves."""

import errno
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Generic, TypeVar

from trainguard.sandbox import caches, inside, spawned, worker
from trainguard.sandbox.effects import CannotRedirect
from trainguard.sandbox.gate import LinkTreeGate, NeedsLinkTree, OverlayGate
from trainguard.sandbox.seccomp import Listener
from trainguard.sandbox.session import GRACE_SECONDS, POLL_SECONDS, STARTED_AT, Refusal, Session
from trainguard.sandbox.worker import Task, View

T = TypeVar("T")

# It runs in a separate session and waits for its input to close, so it cleans up even after SIGKILL to our whole group.
_CLEAN_UP = """
read line; kill -s KILL -- "-$1"
for attempt in 1 2 3; do rm -rf "$2" || { chmod -R u+rwx "$2"; continue; }; break; done
"""


class _Unavailable(Exception):
    """This kind of view is not available here."""


@dataclass(frozen=True)
class Outcome(Generic[T]):
    result: T
    """The worker's copy, as the job has left it. If the worker has died, the one that was given."""
    refusal: Refusal | None = None
    death: str | None = None
    """How the worker has ended, if it did so without a result."""


def run(
    job: Callable[[T], object],
    result: T,
    *,
    with_prepared_datasets: bool = False,
    cache_dir: str | None = None,
    inherits_memory: bool = sys.platform == "linux",
    on_message: Callable[[Any], object] = lambda message: None,
) -> Outcome[T]:
    """Calls `job(result)` in a worker. Raises `OSError` if none can be started.

    With `inherits_memory` the worker is forked. Otherwise it is a new Python, as on macOS and Windows, and the job
    must pickle. `with_prepared_datasets` counts the whole cache of `datasets`, and `cache_dir`, as
    download caches.
    """
    found = caches.Caches(caches.find(with_prepared_datasets=with_prepared_datasets, chosen=cache_dir), time.time())
    if not hasattr(os, "fork"):
        task = Task(job, result, View.COPY_TREE if inside.this.session is None else View.INHERITED)
        session = Session(_new_scratch(), found, has_link_tree=False, has_copy_tree=True)
        with spawned.finished(task, session) as status:
            return _outcome(task, session, status)
    views = [View.OVERLAY, View.WATCHED_LINK_TREE, View.LINK_TREE] if sys.platform == "linux" else [View.LINK_TREE]
    reason = ""
    for view in [View.INHERITED] if inside.this.session is not None else views:
        try:
            return _attempt(Task(job, result, view), found, inherits_memory, on_message)
        except _Unavailable as error:
            reason = str(error)
        except NeedsLinkTree as path:
            print(
                f"trainguard: restarting the check with another kind of file isolation, to keep {path} unchanged",
                file=sys.stderr,
            )
    raise OSError(f"cannot isolate the check from your files ({reason})")


def _new_scratch() -> str:
    """The path of a socket below macOS' default temporary folder would be too long, and `multiprocessing` needs one."""
    is_too_long = sys.platform == "darwin" and tempfile.gettempdir().startswith("/var/folders/")
    folder = "/tmp" if is_too_long and os.access("/tmp", os.W_OK) else None
    return os.path.realpath(tempfile.mkdtemp(prefix="trainguard-", dir=folder))


def _outcome(task: Task, session: Session, status: int) -> Outcome[Any]:
    with suppress(FileNotFoundError):
        return Outcome(*pickle.loads(Path(session.shared, "result").read_bytes()))
    how = f"with status {status}" if status >= 0 else f"by {signal.Signals(-status).name}"
    return Outcome(task.result, session.refusal(), how)


def _attempt(
    task: Task, found: caches.Caches, inherits_memory: bool, on_message: Callable[[Any], object]
) -> Outcome[Any]:
    with ExitStack() as stack:
        scratch = _new_scratch()
        session = Session(scratch, found, has_link_tree=task.view is not View.OVERLAY)
        ours, theirs = map(stack.enter_context, Pipe())
        closers = stack.enter_context(ExitStack())  # They run once the worker is gone.
        process = _start(task, session, ours, theirs, inherits_memory)
        stack.enter_context(_cleaned_up(process, scratch))
        theirs.close()
        session = replace(session, worker=process)
        Path(session.shared).mkdir()
        watch = _Watch(session, ours, on_message)
        try:
            watch.connect(task.view, closers)
        except (OSError, EOFError) as error:
            raise _Unavailable(error) from None
        return _outcome(task, session, watch.until_the_end())


def _start(task: Task, session: Session, ours: Connection, theirs: Connection, inherits_memory: bool) -> int:
    sys.stdout.flush()
    sys.stderr.flush()
    with warnings.catch_warnings(action="ignore"):  # Python warns of forking beside other threads.
        process = os.fork()
    if process:
        return process
    try:
        ours.close()
        os.setsid()
        if inherits_memory:
            worker.work(task, session, theirs)
        os.set_inheritable(theirs.fileno(), True)
        os.execv(sys.executable, worker.command(task, session, theirs.fileno()))
    finally:
        os._exit(1)


@contextmanager
def _cleaned_up(process: int, scratch: str) -> Iterator[None]:
    command, nowhere = ["/bin/sh", "-c", _CLEAN_UP, "sh", str(process), scratch], subprocess.DEVNULL
    options: dict[str, Any] = {"stdout": nowhere, "stderr": nowhere, "cwd": "/", "env": {"PATH": os.defpath}}
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **options) as cleaner:
        try:
            yield
        finally:
            with suppress(OSError):
                if not os.waitpid(process, os.WNOHANG)[0]:
                    os.kill(process, signal.SIGKILL)
                    os.waitpid(process, 0)
            cleaner.communicate(b"\n")


class _Watch:
    def __init__(self, session: Session, pipe: Connection, on_message: Callable[[Any], object]) -> None:
        self._session, self._pipe, self._on_message = session, pipe, on_message
        self._calls: tuple[Listener, LinkTreeGate | OverlayGate] | None = None
        self._poll = select.poll()
        self._poll.register(pipe, select.POLLIN)

    def connect(self, view: View, closers: ExitStack) -> None:
        """The worker starts only when told to, so that it never runs without the process that cleans up."""
        self._pipe.send(None)
        if isinstance(covered := self._pipe.recv(), OSError):
            raise covered
        if view.is_watched:
            with socket.socket(fileno=os.dup(self._pipe.fileno())) as channel:
                (descriptor,) = socket.recv_fds(channel, 1, 1)[1]
            closers.callback(os.close, descriptor)
            Path(f"/proc/{self._session.worker}/mem").open("rb").close()  # Paths are read from there.
            gate = OverlayGate(self._session, covered) if view is View.OVERLAY else LinkTreeGate(self._session)
            closers.callback(gate.close)
            self._calls = Listener(descriptor), gate
            self._poll.register(descriptor, select.POLLIN)
        self._pipe.send(None)

    def until_the_end(self) -> int:
        """Returns the worker's exit code."""
        deadline, next_look = None, 0.0
        while True:
            events = self._poll.poll(POLL_SECONDS * 1000)
            for descriptor, event in events:
                if not event & select.POLLIN:
                    self._poll.unregister(descriptor)
                elif descriptor == self._pipe.fileno():
                    self._receive()
                else:
                    self._answer()
            if (now := time.monotonic()) < next_look:
                continue
            next_look = now + POLL_SECONDS
            ended, status = os.waitpid(self._session.worker, os.WNOHANG)
            if ended:
                while self._pipe.poll() and self._receive():
                    pass
                return os.waitstatus_to_exitcode(status)
            if deadline is None and self._session.refusal() is not None:
                deadline = now + GRACE_SECONDS
            elif deadline is not None and now > deadline:
                os.kill(self._session.worker, signal.SIGKILL)

    def _receive(self) -> bool:
        try:
            message = self._pipe.recv_bytes()
        except (EOFError, OSError):
            with suppress(KeyError):
                self._poll.unregister(self._pipe)
            return False
        self._on_message(pickle.loads(message))
        return True

    def _answer(self) -> None:
        assert self._calls is not None
        listener, gate = self._calls
        if (call := listener.receive()) is None:
            return
        try:
            listener.answer(call, gate.judge(call))
        except OSError as error:
            listener.answer(call, error.errno or errno.EIO)
        except CannotRedirect as refusal:
            self._session.refuse(Refusal(str(refusal), _started_at(call.process)))
            listener.answer(call, errno.EROFS)


def _started_at(process: int) -> str | None:
    with suppress(OSError):
        for entry in Path(f"/proc/{process}/environ").read_bytes().split(b"\0"):
            name, _, value = os.fsdecode(entry).partition("=")
            if name == STARTED_AT:
                return value
    return None
