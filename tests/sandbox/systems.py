"""Runs `trainguard check` as on other systems: a seccomp filter takes system calls away, as Docker's profile does."""

import ctypes
import errno
import json
import os
import platform
import struct
import sys
import tempfile
import traceback
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

from trainguard import cli
from trainguard.isolation import landlock

_UNSHARE, _SECCOMP = {"x86_64": (272, 317), "aarch64": (97, 277)}.get(platform.machine(), (0, 0))
_LANDLOCK = 444
_DENIED = {
    "namespaces": [],
    "user namespace": [],
    "docker": [_UNSHARE],
    "no landlock": [_UNSHARE, _LANDLOCK],
    "no kernel support": [_UNSHARE, _LANDLOCK, _SECCOMP],
}
SYSTEMS = list(_DENIED)
WITH_OVERLAY = SYSTEMS[:2]
STARTING_PROGRAMS = SYSTEMS[:3]
WINDOWS = "simulated Windows"
"""Its worker is a new Python, which has to import the libraries."""


def become(system):
    """For the rest of this process."""
    if system == WINDOWS:
        del os.fork
        os.environ["PYTHONPATH"] = str(Path(__file__).parents[1] / "smoke/simulated_windows")
    if system == WINDOWS or sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    if system == "user namespace" and not os.geteuid():  # Root keeps all but CAP_SYS_ADMIN.
        header, sets = struct.pack("Ii", 0x20080522, 0), (ctypes.c_uint32 * 6)()
        libc.capget(header, sets)
        sets[0] &= ~(1 << 21)
        assert libc.capset(header, sets) == 0
    steps = [(0x20, 0, 0, 0)]
    for number in _DENIED[system]:
        steps += [(0x15, 0, 1, number), (0x06, 0, 0, 0x50000 | errno.EPERM)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in [*steps, (6, 0, 0, 0x7FFF0000)]))
    libc.prctl(38, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    assert libc.prctl(22, ctypes.c_ulong(2), struct.pack("HP", len(steps) + 1, ctypes.addressof(code))) == 0


@cache
def _has_overlay(system):
    probe = "import os; from trainguard.sandbox import inside; os._exit(40 + inside.session().has_link_tree)"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.py").write_text(probe)
        return "status 40" in Check(system, "probe.py", cwd=folder).wait().reason


def require(system):
    """Skips the test where this machine lacks what the system has."""
    if system not in (SYSTEMS[-1], WINDOWS) and (sys.platform != "linux" or not _UNSHARE):
        pytest.skip("needs Linux")
    if system == "docker" and landlock.version() < 2:
        pytest.skip("this kernel has no Landlock")
    if system in WITH_OVERLAY and not _has_overlay(system):
        pytest.skip("this machine allows no overlay in a namespace")


@dataclass
class Ended:
    status: int
    report: dict
    printed: str

    @property
    def reason(self):
        return " ".join(self.report.get("incomplete_reasons", ()))


class Check:
    """A fork of this process, in a process group of its own. It has the libraries imported already."""

    def __init__(self, system, *arguments, cwd=".", command=("check", "--format", "json")):
        self._out, self._err = tempfile.TemporaryFile("a+"), tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.pid = os.fork()
        if self.pid:
            return
        status = 99
        try:
            os.setsid()
            os.chdir(cwd)
            os.dup2(self._out.fileno(), 1)
            os.dup2(self._err.fileno(), 2)
            sys.stdout, sys.stderr, tempfile.tempdir = open(1, "w"), open(2, "w"), None  # noqa: SIM115
            become(system)
            status = cli.run([*command, *arguments])
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)

    @property
    def printed(self):
        return os.pread(self._err.fileno(), 1 << 24, 0).decode()

    def wait(self):
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        with self._out, self._err:
            out = os.pread(self._out.fileno(), 1 << 24, 0)
            return Ended(status, json.loads(out) if out.startswith(b"{") else None, self.printed)


def state(*folders):
    """Of each file and folder. Any change moves its ctime, even one that is undone afterwards."""
    found = {}
    for folder in folders:
        for top, names, files in os.walk(folder):
            for path in [Path(top), *(Path(top, name) for name in (*names, *files))]:
                status = path.lstat()
                content = path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
                found[str(path)] = content, status.st_mode, status.st_mtime_ns, status.st_ctime_ns
    return found


if __name__ == "__main__":  # python -m tests.sandbox.systems SYSTEM PROGRAM [ARGS]
    become(sys.argv[1])
    os.execvp(sys.argv[2], sys.argv[2:])
