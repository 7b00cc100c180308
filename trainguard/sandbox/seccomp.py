"""Has Linux pause each system call that would change a file, until the supervisor has answered (5.5 and later).

This needs no privilege, works under Docker's default profile, and is inherited by every program.
"""

import ctypes
import errno
import os
import platform
import struct
from typing import NamedTuple

from trainguard.sandbox import raw
from trainguard.sandbox.effects import WRITE_FLAGS, Effect, of_open

_MACHINES = {"x86_64": (0, 0xC000003E, 317), "aarch64": (1, 0xC00000B7, 277)}
"""The column in `_CALLS`, the audit architecture, and the number of `seccomp`."""
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_REMOVEDIR, _AT_SYMLINK_FOLLOW = -100, 0x100, 0x200, 0x400
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_PATH_MAX = 4096


class _Path(NamedTuple):
    """Where a call has a path, by the positions of its arguments."""

    effect: Effect
    folder: int | None
    """A descriptor that the path is relative to."""
    name: int | None
    flags: int | None = None


_E = Effect
# The numbers on x86_64 and aarch64, and the paths. The effect of `open` and `openat` comes from their flags.
_CALLS: dict[str, tuple[tuple[int | None, int], list[_Path]]] = {
    name: (numbers, [_Path(*path) for path in paths])  # type: ignore[misc]
    for name, numbers, *paths in (
        ("open", (2, None), (_E.WRITE, None, 0, 1)),
        ("openat", (257, 56), (_E.WRITE, 0, 1, 2)),
        ("chdir", (80, 49), (_E.READ, None, 0)),
        ("creat", (85, None), (_E.OVERWRITE, None, 0)),
        ("truncate", (76, 45), (_E.MODIFY, None, 0)),
        ("mkdir", (83, None), (_E.CREATE, None, 0)),
        ("mkdirat", (258, 34), (_E.CREATE, 0, 1)),
        ("mknod", (133, None), (_E.CREATE, None, 0)),
        ("mknodat", (259, 33), (_E.CREATE, 0, 1)),
        ("rmdir", (84, None), (_E.REMOVE, None, 0)),
        ("unlink", (87, None), (_E.REMOVE, None, 0)),
        ("unlinkat", (263, 35), (_E.REMOVE, 0, 1)),
        ("rename", (82, None), (_E.REMOVE, None, 0), (_E.REPLACE, None, 1)),
        ("renameat", (264, 38), (_E.REMOVE, 0, 1), (_E.REPLACE, 2, 3)),
        ("renameat2", (316, 276), (_E.REMOVE, 0, 1), (_E.REPLACE, 2, 3)),
        ("link", (86, None), (_E.MODIFY_LINK, None, 0), (_E.CREATE, None, 1)),
        ("linkat", (265, 37), (_E.MODIFY_LINK, 0, 1, 4), (_E.CREATE, 2, 3)),
        ("symlink", (88, None), (_E.CREATE, None, 1)),
        ("symlinkat", (266, 36), (_E.CREATE, 1, 2)),
        ("chmod", (90, None), (_E.MODIFY, None, 0)),
        ("fchmod", (91, 52), (_E.MODIFY, 0, None)),
        ("fchmodat", (268, 53), (_E.MODIFY, 0, 1)),
        ("fchmodat2", (452, 452), (_E.MODIFY, 0, 1, 3)),
        ("chown", (92, None), (_E.MODIFY, None, 0)),
        ("fchown", (93, 55), (_E.MODIFY, 0, None)),
        ("lchown", (94, None), (_E.MODIFY_LINK, None, 0)),
        ("fchownat", (260, 54), (_E.MODIFY, 0, 1, 4)),
        ("utime", (132, None), (_E.MODIFY, None, 0)),
        ("utimes", (235, None), (_E.MODIFY, None, 0)),
        ("futimesat", (261, None), (_E.MODIFY, 0, 1)),
        ("utimensat", (280, 88), (_E.MODIFY, 0, 1, 3)),
        ("setxattr", (188, 5), (_E.MODIFY, None, 0)),
        ("lsetxattr", (189, 6), (_E.MODIFY_LINK, None, 0)),
        ("fsetxattr", (190, 7), (_E.MODIFY, 0, None)),
        ("removexattr", (197, 14), (_E.MODIFY, None, 0)),
        ("lremovexattr", (198, 15), (_E.MODIFY_LINK, None, 0)),
        ("fremovexattr", (199, 16), (_E.MODIFY, 0, None)),
    )
}
_ABSENT = (425, 437, 463, 466, 469)
"""io_uring_setup, openat2, setxattrat, removexattrat and file_setattr fail as on an older kernel."""


class Call(NamedTuple):
    id: int
    process: int
    name: str
    arguments: tuple[int, ...]

    @property
    def removes_folder(self) -> bool:
        return self.name == "rmdir" or (self.name == "unlinkat" and bool(self.arguments[2] & _AT_REMOVEDIR))

    def paths(self) -> list[tuple[str, Effect]]:
        """Absolute, with their symlinks. Raises `OSError` if the process or one of its descriptors is gone."""
        return [(self._path(each), self._effect(each)) for each in _CALLS[self.name][1]]

    def _path(self, path: _Path) -> str:
        name = "" if path.name is None else self._text(self.arguments[path.name])
        if name.startswith("/"):
            return name
        folder = _AT_FDCWD if path.folder is None else ctypes.c_int(self.arguments[path.folder]).value
        base = f"/proc/{self.process}/{'cwd' if folder == _AT_FDCWD else f'fd/{folder}'}"
        if not name and (folder == _AT_FDCWD or path.effect not in (Effect.MODIFY, Effect.MODIFY_LINK)):
            raise raw.error(errno.ENOENT, name)
        return f"{raw.readlink(base)}/{name}" if name else base

    def _effect(self, path: _Path) -> Effect:
        flags = 0 if path.flags is None else self.arguments[path.flags]
        if self.name.startswith("open"):
            return of_open(flags)
        if self.name == "linkat":
            return Effect.MODIFY if flags & _AT_SYMLINK_FOLLOW else Effect.MODIFY_LINK
        return Effect.MODIFY_LINK if flags & _AT_SYMLINK_NOFOLLOW else path.effect

    def _text(self, address: int) -> str:
        if not address:
            return ""
        with raw.open_file(f"/proc/{self.process}/mem", "rb", buffering=0) as memory:
            return os.fsdecode(os.pread(memory.fileno(), _PATH_MAX, address).partition(b"\0")[0])


def install(*, with_folders: bool) -> int:
    """Filters this process and all that it starts. Returns the listener, or raises `OSError`.

    `with_folders` also pauses the calls that enter or open a folder.
    """
    if platform.machine() not in _MACHINES:
        raise raw.error(errno.ENOSYS, platform.machine())
    column, architecture, seccomp = _MACHINES[platform.machine()]
    load, if_equal, if_at_least, if_any_bit, give = 0x20, 0x15, 0x35, 0x45, 0x06
    allow, notify, absent = ((give, 0, 0, value) for value in (0x7FFF0000, 0x7FC00000, 0x50000 | errno.ENOSYS))
    # Calls in another instruction set have other numbers, so they all fail.
    program = [(load, 0, 0, 4), (if_equal, 1, 0, architecture), absent]
    program += [(load, 0, 0, 0), (if_at_least, 0, 1, 0x40000000), absent]
    paused = WRITE_FLAGS | (os.O_DIRECTORY if with_folders else 0)
    for unseen in _ABSENT:
        program += [(if_equal, 0, 1, unseen), absent]
    for name, (numbers, paths) in _CALLS.items():
        steps = [notify]
        if name.startswith("open"):
            steps = [(load, 0, 0, 16 + 8 * (paths[0].flags or 0)), (if_any_bit, 0, 1, paused), notify, allow]
        if (number := numbers[column]) is not None and (with_folders or name != "chdir"):
            program += [(if_equal, 0, len(steps), number), *steps]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in (*program, allow)))
    libc, no_new_privileges, set_filter, new_listener = ctypes.CDLL(None, use_errno=True), 38, 1, 8
    libc.prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    header = struct.pack("HP", len(program) + 1, ctypes.addressof(code))
    if (listener := libc.syscall(seccomp, set_filter, new_listener, header)) < 0:
        raise raw.error(ctypes.get_errno(), "seccomp")
    return int(listener)


class Listener:
    def __init__(self, descriptor: int) -> None:
        column = _MACHINES[platform.machine()][0]
        self.descriptor, self._names = descriptor, {numbers[column]: name for name, (numbers, _) in _CALLS.items()}
        self._ioctl = ctypes.CDLL(None).ioctl

    def receive(self) -> Call | None:
        """None if the caller was interrupted in the meantime."""
        buffer = ctypes.create_string_buffer(80)
        if self._ioctl(self.descriptor, ctypes.c_ulong(_RECEIVE), buffer) < 0:
            return None
        identity, process, _, number, _, _, *arguments = struct.unpack("QIIiIQ6Q", buffer.raw)
        return Call(identity, process, self._names[number], tuple(arguments))

    def answer(self, call: Call, error: int | None) -> None:
        """With None, the kernel carries the call out. Otherwise it returns that errno, or success for 0."""
        answer = struct.pack("QqiI", call.id, 0, -(error or 0), _CONTINUE if error is None else 0)
        self._ioctl(self.descriptor, ctypes.c_ulong(_SEND), answer)
