"""Runs a program as a child that seems to be this process: it gets the streams and signals, and sets the status."""

import os
import resource
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

_PASSED_ON = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_FROM_KEYS = (signal.SIGINT, signal.SIGQUIT)


def wait_for(command: Sequence[str]) -> int:
    """The exit status, or minus the signal that ended it. Raises `OSError` if it cannot be started."""
    child = subprocess.Popen(command, close_fds=False)

    def pass_on(number: int, frame: Any) -> None:
        if not (number in _FROM_KEYS and _is_in_the_foreground()):  # Then the terminal has sent it to the child too.
            child.send_signal(number)

    for number in (*_PASSED_ON, *_FROM_KEYS):
        signal.signal(number, pass_on)
    return child.wait()


def end_with(status: int) -> NoReturn:
    if status < 0:
        sys.stderr.flush()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core file of this process would replace the child's.
        with suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


def _is_in_the_foreground() -> bool:
    with suppress(OSError), open(os.ctermid(), "rb", buffering=0) as terminal:  # noqa: PTH123
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
