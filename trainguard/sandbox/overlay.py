"""A copy-on-write view that the kernel provides: overlay mounts in a mount namespace (Linux 5.12 and later).

A folder with mounts below it cannot be an overlay's lower layer, so each largest folder without any gets an overlay.
Everything else becomes read-only, except for the download caches.

An overlay cannot take a write to a system folder, directly into a folder with mounts below it, or to another user's
files, nor a very large rename. The check then says so and restarts with a link tree.
"""

import ctypes
import os
import re
import stat
import struct
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from trainguard.sandbox import raw
from trainguard.sandbox.session import Session

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _RECURSIVE, _SLAVE = 0x1000, 0x4000, 0x80000
_MOUNT_SETATTR, _AT_RECURSIVE, _READ_ONLY = 442, 0x8000, 1
_LOCAL = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "tmpfs", "overlay")
"""Other file systems get an overlay only where the job is, as a mount on an unreachable server would hang."""
_SYSTEM = ("/boot", "/dev", "/etc", "/lib", "/proc", "/run", "/snap", "/sys", "/usr", "/var")
"""A script seldom writes to these, and their sockets could not be reached through an overlay."""


def enter(session: Session) -> list[str]:
    """Moves this process, which must have one thread, into the view. Returns the folders that have an overlay.

    After an `OSError`, the process must exit.
    """
    cwd, layers = raw.getcwd(), Path(session.scratch, "layers")
    used = [os.path.realpath(each) for each in (cwd, Path.home(), tempfile.gettempdir(), "/var/tmp", "/dev/shm")]
    layers.mkdir()
    os.setxattr(layers, "user.trainguard", b"")  # The upper layer's file system must have these.
    _unshare()
    _mount("none", "/", flags=_RECURSIVE | _SLAVE)  # No mount of ours reaches another process.
    kept = {folder: os.open(folder, os.O_PATH) for folder in (session.shared, *session.caches.folders)}
    os.chdir(layers)
    covered = []
    for number, folder in enumerate(_coverable(used)):
        with suppress(OSError):
            _cover(folder, str(number), used)
            covered.append(folder)
    if os.access(cwd, os.W_OK) and not any(raw.is_within(cwd, folder) for folder in covered):
        raise OSError(f"{cwd} can have no overlay")
    for source, target in ((session.shared, str(layers)), *((folder, folder) for folder in kept)):
        _mount(f"/proc/self/fd/{kept[source]}", target, flags=_BIND | _RECURSIVE)
    _set_read_only("/", True)
    for folder in ("/proc", *covered, *kept):
        with suppress(OSError):  # A cache may be permanently read-only.
            _set_read_only(folder, False)
    for descriptor in kept.values():
        os.close(descriptor)
    if os.geteuid():
        _call("capset", struct.pack("Ii", 0x20080522, 0), bytes(24))  # Permissions apply as in the real run.
    os.chdir(cwd)
    return covered


def _unshare() -> None:
    user, group = os.geteuid(), os.getegid()
    try:
        _call("unshare", _NEW_MOUNTS)
    except PermissionError:
        _call("unshare", _NEW_MOUNTS | _NEW_USERS)
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            Path("/proc/self", name).write_text(text)


def _coverable(used: list[str]) -> list[str]:
    mounts = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        fields, described = (part.split() for part in line.split(b" - ", 1))
        point = os.fsdecode(re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), fields[4]))
        mounts[point] = described[0].decode(), b"rw" in fields[5].split(b",")

    def search(folder: str, kind: str, is_writable: bool) -> Iterator[str]:
        kind, is_writable = mounts.get(folder, (kind, is_writable))
        holds_job = any(raw.is_within(each, folder) for each in used)
        is_system = any(raw.is_within(folder, each) for each in _SYSTEM)
        if not holds_job and (is_system or kind not in _LOCAL):
            return
        if any(point != folder and raw.is_within(point, folder) for point in mounts) or (
            is_system and folder not in used and not raw.is_within(used[0], folder)
        ):
            with suppress(OSError):
                for entry in [each for each in os.scandir(folder) if each.is_dir(follow_symlinks=False)]:
                    yield from search(entry.path, kind, is_writable)
        elif is_writable and folder != "/":
            yield folder

    return list(search("/", "", False))


def _cover(folder: str, name: str, used: list[str]) -> None:
    upper, work = Path(name, "upper"), Path(name, "work")
    work.mkdir(parents=True)
    # In a user namespace, a folder of another user cannot be copied up. So those above the job's are made in advance.
    inside = [Path(each).relative_to(folder) for each in used if raw.is_within(each, folder) and Path(each).is_dir()]
    ahead = sorted({Path(), *inside, *(parent for each in inside for parent in each.parents)})
    for each in ahead:
        (upper / each).mkdir()
    for each in reversed(ahead):
        original = Path(folder, each)
        status = original.stat()
        rights = sum(bit for bit in (os.R_OK, os.W_OK, os.X_OK) if os.access(original, bit))
        (upper / each).chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXU | rights << 6)
        os.utime(upper / each, ns=(status.st_atime_ns, status.st_mtime_ns))
    lower = os.open(folder, os.O_PATH)
    try:
        options = f"lowerdir=/proc/self/fd/{lower},upperdir={upper},workdir={work},userxattr,volatile"
        _mount("overlay", folder, "overlay", options=options)
    finally:
        os.close(lower)


def _mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    _call("mount", *map(os.fsencode, (source, target, kind)), ctypes.c_ulong(flags), options.encode())


def _set_read_only(folder: str, is_read_only: bool) -> None:
    """Setting it covers the mounts below the folder too. Clearing it does not."""
    change = struct.pack("4Q", *((_READ_ONLY, 0) if is_read_only else (0, _READ_ONLY)), 0, 0)
    flags = _AT_RECURSIVE if is_read_only else 0
    _call("syscall", _MOUNT_SETATTR, -1, os.fsencode(folder), flags, change, ctypes.c_size_t(len(change)))


def _call(name: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments) < 0:
        raise raw.error(ctypes.get_errno(), name)
