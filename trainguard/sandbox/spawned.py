"""Starts and ends a worker where there is no `fork`, no signal and no shell to clean up, as on Windows."""

import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil

from trainguard.sandbox import raw, worker
from trainguard.sandbox.session import GRACE_SECONDS, POLL_SECONDS, Session

# It waits for its input to close, so it cleans up even after the command has been killed. It is in no process group
# or console of ours. Files stay locked for a moment after their process has ended.
_CLEAN_UP = """
import contextlib, os, shutil, time, psutil
found = []
with contextlib.suppress(psutil.Error):
    found = [psutil.Process(int(sys.argv[1]))]
sys.stdin.read()
with contextlib.suppress(psutil.Error, IndexError):
    found += found[0].children(recursive=True)
for process in found:
    with contextlib.suppress(psutil.Error):
        process.kill()
def allow(function, path, error):
    with contextlib.suppress(OSError):
        os.path.islink(path) or os.chmod(path, 0o700)
for attempt in range(50):
    shutil.rmtree(sys.argv[2], onerror=allow)
    if not os.path.exists(sys.argv[2]):
        break
    time.sleep(0.1)
"""


@contextmanager
def finished(task: worker.Task, session: Session) -> Iterator[int]:
    """Runs the worker until it exits, and yields its exit code. Afterwards its processes and files are removed."""
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, session.scratch, ignore_errors=True)
        Path(session.shared).mkdir()
        sys.stdout.flush()
        process = stack.enter_context(subprocess.Popen(worker.command(task, session)))
        stack.callback(process.kill)
        stack.enter_context(_cleaner(process.pid, session.scratch))
        Path(session.shared, worker.MAY_START).touch()
        yield _wait(process, session)


def _cleaner(process: int, scratch: str) -> subprocess.Popen[bytes]:
    folder = str(Path(psutil.__file__).parents[1])
    code = f"import sys; sys.path.append({folder!a}){_CLEAN_UP}"
    command = [sys.executable, "-I", "-S", "-B", "-c", code, str(process), raw.unlimited(scratch, always=True)]
    flags = sum(getattr(subprocess, name, 0) for name in ("CREATE_NEW_PROCESS_GROUP", "CREATE_NO_WINDOW"))
    options: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "creationflags": flags}
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **options)


def _wait(process: subprocess.Popen[bytes], session: Session) -> int:
    deadline = None
    while (status := process.poll()) is None:
        time.sleep(POLL_SECONDS)
        if deadline is None and session.refusal() is not None:
            deadline = time.monotonic() + GRACE_SECONDS
        elif deadline is not None and time.monotonic() > deadline:
            process.kill()
    return status
