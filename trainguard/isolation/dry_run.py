"""Runs user code outside the real step. It always does so in a forked child, whose state is then discarded.

Python code can keep state in too many places to save and restore them all. A fork makes that unnecessary.
"""

import gc
import os
import pickle
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from typing import Any, NoReturn, TypeVar

from trainguard.compat.models import is_out_of_memory
from trainguard.compat.torch_.backward import keep_backward_working
from trainguard.compat.torch_.devices import host_as_default
from trainguard.compat.torch_.host import cpu_as_device
from trainguard.inspection.randomness import RandomState
from trainguard.inspection.source import causes, describe, raised_at
from trainguard.isolation import CHECK_VARIABLE, confinement
from trainguard.isolation.confinement import Refused

T = TypeVar("T")

TIMEOUT_SECONDS = 120.0
IDLE_SECONDS = 2.0
"""A child has none of its parent's threads. Code that waits for one uses no CPU time, and is stopped after this."""
IDLE_SECONDS_UNCONFINED = 120.0
"""An unconfined child may be waiting for a download."""
_DEVICE_WORDS = re.compile(r"(?<![a-z])(cuda|gpu|triton|xpu|mps|xla|npu|cpu'? backend|on cpu)(?![a-z])", re.IGNORECASE)


class Unavailable(Exception):
    """The experiment could not be carried out. The message is the reason for a `skipped` entry."""


class Stalled(Unavailable):
    """The dry run timed out, and another one with the same code would too."""


class NoResources(Unavailable):
    """There was no memory, process or folder for the dry run. This says nothing about the user's code."""


class UserCodeError(Unavailable):
    """The user's code raised an exception. The message describes the exception."""

    def __init__(self, message: str, location: str | None = None) -> None:
        super().__init__(message)
        self.location = location


class _InternalBug(BaseException):
    """Carries an exception from trainguard's code through the user's code."""


def internal_code(hook: Callable[..., T]) -> Callable[..., T]:
    """Wraps a trainguard hook that user code will call, so that its exceptions are not blamed on the user's code."""

    def call(*args: Any) -> T:
        try:
            return hook(*args)
        except Exception as error:
            raise _InternalBug from error

    return call


@contextmanager
def user_code() -> Iterator[None]:
    """Wraps each call of user code in an experiment. An exception anywhere else is a bug in trainguard."""
    try:
        yield
    except Unavailable:
        raise
    except _InternalBug as bug:
        raise bug.__cause__ or bug from None
    except Exception as error:
        if out_of_memory := _out_of_memory(error):
            raise out_of_memory from error
        if is_isolated() and confinement.may_have_caused(error):
            raise Unavailable(f"it needs what a dry run does not have ({describe(error)})") from error
        if _this_child is not None and _this_child.replaces_a_device and _is_about_a_device(error):
            raise Unavailable(f"it runs only on an accelerator ({describe(error)})") from error
        raise UserCodeError(describe(error), raised_at(error, prefer_user_code=True)) from error


def _is_about_a_device(error: BaseException) -> bool:
    """Decided from the message, or from the line that raised it, such as `assert x.is_cuda`."""
    texts = [text for cause in causes(error) for text in (str(cause), _line_of(cause))]
    return any(map(_DEVICE_WORDS.search, texts))


def _line_of(error: BaseException) -> str:
    return next((frame.line or "" for frame in reversed(traceback.extract_tb(error.__traceback__))), "")


def _out_of_memory(error: BaseException) -> NoResources | None:
    """A child allocates no device memory, so there a device out-of-memory error can only be raised by user code."""
    if is_isolated():
        is_oom = any(isinstance(cause, MemoryError) or "allocate mem" in str(cause) for cause in causes(error))
    else:
        is_oom = any(map(is_out_of_memory, causes(error)))
    return NoResources(f"trainguard ran out of memory ({describe(error)})") if is_oom else None


@dataclass
class _Child:
    pipe: Any
    is_waiting: bool = False
    replaces_a_device: bool = False

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """While it waits for a nested dry run, this process does not count as idle."""
        before, self.is_waiting = self.is_waiting, True
        try:
            yield
        finally:
            self.is_waiting = before


_this_child: _Child | None = None


def can_fork() -> bool:
    return hasattr(os, "fork")


def is_in_a_check() -> bool:
    """Whether this process belongs to `trainguard check`, so that it will never train and its writes are private."""
    return CHECK_VARIABLE in os.environ


def is_isolated() -> bool:
    return _this_child is not None


@contextmanager
def without_the_device(copies: Mapping[int, Any]) -> Iterator[None]:
    """In a child: the CPU replaces the accelerator, and code that needs a real one raises `Unavailable`."""
    assert _this_child is not None
    _this_child.replaces_a_device = True
    with cpu_as_device(copies):
        yield


def send_to_parent(message: Any) -> None:
    assert _this_child is not None
    _this_child.pipe.send_bytes(pickle.dumps(("message", message)))


@dataclass(frozen=True)
class DryRun:
    confined: bool = True
    """False lets the child print, write new files, open connections and run without a timeout, like a loader worker."""
    on_message: Callable[[Any], None] | None = None

    def run(self, experiment: Callable[[], T]) -> T:
        """The experiment's return value, which must be picklable. Raises `UserCodeError` or another `Unavailable`.

        Its temporary folder is the only one that a confined child can write, and is removed afterwards.
        """
        if not can_fork():
            raise Unavailable("this system cannot fork a process for a dry run")
        with ExitStack() as cleanup:
            try:
                scratch = tempfile.mkdtemp(prefix="trainguard-")
                cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
                reader, writer = map(cleanup.enter_context, Pipe(duplex=False))
                randomness = RandomState()  # Python reseeds its generator in a child.
                default_device = host_as_default()  # Asking for it may use the device, which a child cannot.
                pid = _fork()
            except OSError as error:
                raise NoResources(f"no process could be started for a dry run ({describe(error)})") from None
            if pid == 0:
                self._work(experiment, writer, scratch, randomness, default_device)
            try:
                writer.close()
                kind, value = self._wait(reader)
            finally:
                was_killed = _end(pid)
        if kind == "died":
            reason = "the process of the dry run died"
            raise NoResources(f"{reason}, probably for lack of memory") if was_killed else Unavailable(reason)
        if kind == "bug":
            raise RuntimeError(value)
        if kind == "unavailable":
            try:
                raise value
            finally:
                del value  # Its traceback holds this frame, and that cycle would keep the callers' frames alive.
        return value

    def _wait(self, reader: Any) -> tuple[str, Any]:
        with _this_child.waiting() if _this_child is not None else nullcontext():
            while reader.poll(TIMEOUT_SECONDS if self.confined else None):
                try:
                    kind, value = pickle.loads(reader.recv_bytes())
                except (EOFError, OSError):
                    return "died", None
                if kind != "message":
                    return kind, value
                if self.on_message is not None:
                    self.on_message(value)
        return "unavailable", Stalled(f"the dry run took over {TIMEOUT_SECONDS:g} s")

    def _work(
        self, experiment: Callable[[], Any], pipe: Any, scratch: str, randomness: RandomState, default_device: Any
    ) -> NoReturn:
        global _this_child
        try:
            _this_child = child = _Child(pipe, replaces_a_device=bool(_this_child and _this_child.replaces_a_device))
            gc.freeze()  # Finalisers of the parent's garbage would close its files and stop its workers.
            try:
                confinement.detach(keep=pipe.fileno(), silent=self.confined)
                keep_backward_working()
                if self.confined:
                    confinement.confine(scratch)
                idle = IDLE_SECONDS if self.confined else IDLE_SECONDS_UNCONFINED
                threading.Thread(target=_give_up_when_idle, args=(child, idle, os.getppid()), daemon=True).start()
                randomness.restore()
                with default_device:
                    answer = pickle.dumps(("value", experiment()))
            except Unavailable as error:
                answer = pickle.dumps(("unavailable", error))
            except Refused as refusal:
                answer = pickle.dumps(("unavailable", Unavailable(str(refusal))))
            except BaseException as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                answer = pickle.dumps(("bug", f"{describe(error)}, in a dry run at {place.filename}:{place.lineno}"))
                if out_of_memory := _out_of_memory(error):
                    answer = pickle.dumps(("unavailable", out_of_memory))
                elif isinstance(error, SystemExit) or confinement.may_have_caused(error):
                    answer = pickle.dumps(("unavailable", Unavailable(f"it ends in {describe(error)}")))
            _flush()
            pipe.send_bytes(answer)
        finally:
            os._exit(0)


def _fork() -> int:
    _flush()
    # Python warns about forking with threads, and so does the tokenizers library unless this variable is set.
    was_set = "TOKENIZERS_PARALLELISM" in os.environ
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    try:
        with warnings.catch_warnings(action="ignore"):
            return os.fork()
    finally:
        if not was_set:
            del os.environ["TOKENIZERS_PARALLELISM"]


def _flush() -> None:
    with suppress(Exception):  # The program may have closed or replaced them.
        sys.stdout.flush()
        sys.stderr.flush()


def _end(pid: int) -> bool:
    """Kill the child. True if it died of SIGKILL, which for a child that was already dead suggests the OOM killer."""
    with suppress(ProcessLookupError, ChildProcessError):
        os.kill(pid, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
    return False


def _give_up_when_idle(child: _Child, seconds: float, parent: int) -> None:
    used, since = 0.0, time.monotonic()
    while os.getppid() == parent:
        time.sleep(0.25)
        if (now := time.process_time() - time.thread_time()) > used + 0.01 or child.is_waiting:
            used, since = now, time.monotonic()
        elif time.monotonic() - since > seconds:
            reason = "it waits for a thread or a process that a dry run does not have"
            child.pipe.send_bytes(pickle.dumps(("unavailable", Stalled(reason))))
            break
    os._exit(0)
