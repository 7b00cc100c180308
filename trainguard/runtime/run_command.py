"""Runs a program as a transparent child process: it gets this one's streams and signals, and sets its exit status.

A signal that was sent to trainguard alone is forwarded after 0.1 seconds. One that was sent to the whole process group
is not, so the program gets it once. An idle Python beside the program tells the two apart.
"""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

IS_POSIX = hasattr(signal, "pthread_sigmask")
_NAMES = ("SIGTERM", "SIGHUP", "SIGINT", "SIGQUIT", "SIGUSR1", "SIGUSR2") if IS_POSIX else ()
_FORWARDED_SIGNALS = tuple(getattr(signal, name) for name in _NAMES)

# Runs with those signals blocked. Given a signal's number, it answers whether it has just received that signal too.
_LISTENER = """
import os, select, signal, time
got = {}
while True:
    asked = os.read(0, 1) if select.select([0], [], [], 1)[0] else None
    if asked == b"":
        break
    if asked:
        time.sleep(0.1)  # A scheduler signals the processes of a job one after the other.
    for number in signal.sigpending():
        got[signal.sigwait([number])] = time.monotonic()
    if asked:
        os.write(1, b"1" if time.monotonic() - got.pop(asked[0], float("-inf")) < 5 else b"0")
"""


def wait_for(command: Sequence[str]) -> int:
    """The exit status, or minus the signal that ended it. Raises `OSError` if it cannot be started.

    A signal does not say whether it was sent to this process alone, or to its whole group or job and so to the child
    too. A second child, which nobody would signal individually, distinguishes the two cases.
    """
    if not IS_POSIX:
        return _wait_on_windows(command)
    with _blocked():  # The listener's command line holds the child's, so that `pkill -f` matches both or neither.
        listening = [sys.executable, "-I", "-S", "-c", _LISTENER, *command]
        listener = subprocess.Popen(listening, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with listener:
        child = subprocess.Popen(command, close_fds=False)

        def pass_on(number: int, frame: Any) -> None:
            with _blocked(), suppress(ProcessLookupError):
                if not (_has_received(listener, number) and os.getpgid(child.pid) == os.getpgrp()):
                    child.send_signal(number)

        for number in _FORWARDED_SIGNALS:
            signal.signal(number, pass_on)
        return child.wait()


def end_with(status: int) -> NoReturn:
    if status < 0 and IS_POSIX:
        import resource

        sys.stderr.flush()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core file of this process would replace the child's.
        with suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status - (status >> 31 << 32) if status > 0 else status)  # Python needs Windows' 32-bit status signed.


def _wait_on_windows(command: Sequence[str]) -> int:
    """The console sends Ctrl-C to the child too, which may take its time to save. A `.bat` needs its full name."""
    child = subprocess.Popen([shutil.which(command[0]) or command[0], *command[1:]])
    for name in ("SIGINT", "SIGBREAK"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    return child.wait()


def _has_received(listener: Any, number: int) -> bool:
    with suppress(OSError, ValueError):  # It has been killed, or has ended.
        listener.stdin.write(bytes([number]))
        return bool(listener.stdout.read(1) == b"1")
    return False


@contextmanager
def _blocked() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
