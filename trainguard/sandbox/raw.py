"""The file functions as Python provides them, and each system's paths. In a tree, `os` and `open` are redirected."""

import errno
import os
import re
import stat as kinds
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache

access, chdir, chmod, getcwd, lstat, mkdir = os.access, os.chdir, os.chmod, os.getcwd, os.lstat, os.mkdir
readlink, rename, rmdir, scandir, stat = os.readlink, os.rename, os.rmdir, os.scandir, os.stat
open_file, replace, symlink, unlink, utime = open, os.replace, os.symlink, os.unlink, os.utime

system = sys.modules[os.name]
"""`posix` or `nt`, with the functions that this system has."""
IS_WINDOWS = os.name == "nt"
if IS_WINDOWS:
    full_path, final_path = system._getfullpathname, system._getfinalpathname

MAX_LINKS = 40
_STANDARD_STREAMS = ("0", "1", "2")
_LONGEST = 240
"""Windows takes a path of over 247 characters only with a prefix."""
_PREFIX = re.compile(r"\\\\[?.]\\(?:(?=[a-z]:\\)|(UNC\\))", re.IGNORECASE)
JUNCTION = 0xA0000003
_WINDOWS_ERRORS = {errno.ENOENT: 2, errno.EACCES: 5, errno.EINVAL: 87, errno.ENOTEMPTY: 145, errno.EEXIST: 183}
_WINDOWS_ERRORS |= {errno.ENOTDIR: 267, errno.ELOOP: 1921}


def mode_of(path: str, *, follow: bool = False) -> int:
    """0 if there is no such file."""
    try:
        return stat(path, follow_symlinks=follow).st_mode
    except OSError:
        return 0


def kind_of(path: str) -> int:
    """`S_IFREG` or the like, and 0 if there is no such file. A junction, but no mounted disk, counts as a symlink."""
    try:
        status = lstat(path)
        is_junction = getattr(status, "st_reparse_tag", 0) == JUNCTION and not is_device_name(plain(readlink(path)))
    except OSError:
        return 0
    return kinds.S_IFLNK if is_junction else kinds.S_IFMT(status.st_mode)


def make_folders(path: str) -> None:
    if not kind_of(path):
        make_folders(os.path.dirname(path.rstrip(os.sep)))
        with suppress(FileExistsError):
            mkdir(path)


def is_special(path: str) -> bool:
    """Whether it is a device, a pipe or a socket. Writing to one changes no file."""
    if is_device_name(path):  # Asking for a pipe's status would connect to it.
        return path.lower().startswith(("\\\\.\\", "\\\\?\\pipe\\"))
    mode = mode_of(path, follow=True)
    return bool(mode) and not (kinds.S_ISREG(mode) or kinds.S_ISDIR(mode))


def is_within(path: str, folder: str) -> bool:
    if IS_WINDOWS:
        path, folder = os.path.normcase(path), os.path.normcase(folder)
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def is_device_name(path: str) -> bool:
    """Whether a plain, absolute path is a Windows path without a drive, such as that of a pipe or of `nul`."""
    return IS_WINDOWS and path.startswith(("\\\\.\\", "\\\\?\\"))


def plain(path: str) -> str:
    """The path without Windows' prefix for long paths."""
    found = _PREFIX.match(path) if IS_WINDOWS else None
    return path if found is None else "\\\\" * bool(found[1]) + path[found.end() :]


def unlimited(path: str, *, always: bool = False) -> str:
    """The absolute path with Windows' prefix for long paths, if it needs it."""
    if not IS_WINDOWS or (len(path) <= _LONGEST and not always) or is_device_name(path):
        return path
    return f"\\\\?\\UNC{path[1:]}" if path.startswith("\\\\") else f"\\\\?\\{path}"


def absolute(path: str, cwd: Callable[[], str] = getcwd) -> str:
    """Windows resolves `..` before it follows links, and has names that stand for a device in any folder."""
    if not IS_WINDOWS:
        return path if path.startswith("/") else f"{cwd()}/{path}"
    full = plain(full_path(path))
    return full if is_device_name(full) else plain(full_path(os.path.join(cwd(), path)))


def split(path: str) -> tuple[str, list[str]]:
    """The top folder of an absolute path, and the names below it."""
    drive, rest = os.path.splitdrive(path)
    names = [name for name in rest.split(os.sep) if name not in ("", ".")]
    if drive and _real_drive(drive).lower() != f"{drive}\\".lower():
        top, first = split(_real_drive(drive))
        return top, first + names
    return (_real_drive(drive) if drive else os.sep), names


@cache
def _real_drive(drive: str) -> str:
    """A letter may stand for a folder or a network share."""
    with suppress(OSError):
        if not is_device_name(real := plain(final_path(f"{drive}\\"))):
            return real.rstrip("\\") + "\\"
    return f"{drive}\\"


def long_name(folder: str, name: str) -> str:
    """On Windows a file may have a second name, such as `RUNNER~1`."""
    if IS_WINDOWS and "~" in name and kind_of(path := os.path.join(folder, name)) not in (0, kinds.S_IFLNK):
        with suppress(OSError):
            return str(os.path.basename(final_path(path)))
    return name


def real_path(path: str, *, follow: bool = True, root: str = "", process: int | None = None) -> str:
    """`os.path.realpath` of an absolute path, as seen by a `process` whose root folder is `root`.

    With `follow=False`, a link at the end is kept. So is a link in `/proc` to a standard stream.
    """
    if IS_WINDOWS:
        return _real_path_on_windows(path, follow=follow)
    pending, resolved, links = [name for name in reversed(path.split("/")) if name], "", 0
    while pending:
        name = pending.pop()
        if name in (".", ".."):
            resolved = resolved.rpartition("/")[0] if name == ".." else resolved
            continue
        if process and resolved == "/proc" and name in ("self", "thread-self"):
            name = str(process)
        is_stream = name in _STANDARD_STREAMS and resolved.startswith("/proc/") and resolved.endswith("/fd")
        try:
            target = readlink(f"{root}{resolved}/{name}") if (pending or follow) and not is_stream else None
        except OSError:
            target = None
        if target is None:
            resolved += f"/{name}"
            continue
        if (links := links + 1) > MAX_LINKS:
            raise error(errno.ELOOP, path)
        resolved = "" if target.startswith("/") else resolved
        pending += [part for part in reversed(target.split("/")) if part]
    return resolved or "/"


def _real_path_on_windows(path: str, *, follow: bool) -> str:
    folder, name = os.path.split(path := plain(path))
    if is_device_name(path):
        return path
    with suppress(OSError):
        if follow or not name:
            return plain(final_path(unlimited(path)))
    return os.path.join(_real_path_on_windows(folder, follow=True), name) if folder != path else path


def error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path, _WINDOWS_ERRORS.get(number) if IS_WINDOWS else None)
