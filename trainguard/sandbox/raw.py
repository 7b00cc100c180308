"""The file functions as Python provides them. In a link tree, those of `os` and `open` itself are redirected."""

import errno
import os
import stat as kinds

access, chdir, chmod, getcwd, lstat, mkdir = os.access, os.chdir, os.chmod, os.getcwd, os.lstat, os.mkdir
readlink, rename, rmdir, scandir, stat = os.readlink, os.rename, os.rmdir, os.scandir, os.stat
open_file, symlink, unlink, utime = open, os.symlink, os.unlink, os.utime

MAX_LINKS = 40
_STANDARD_STREAMS = ("0", "1", "2")


def mode_of(path: str, *, follow: bool = False) -> int:
    """0 if there is no such file."""
    try:
        return stat(path, follow_symlinks=follow).st_mode
    except OSError:
        return 0


def is_special(path: str) -> bool:
    """Whether it is a device, a pipe or a socket. Writing to one changes no file."""
    mode = mode_of(path, follow=True)
    return bool(mode) and not (kinds.S_ISREG(mode) or kinds.S_ISDIR(mode))


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def real_path(path: str, *, follow: bool = True, root: str = "", process: int | None = None) -> str:
    """`os.path.realpath` of an absolute path, as seen by a `process` whose root folder is `root`.

    With `follow=False`, a link at the end is kept. So is a link in `/proc` to a standard stream.
    """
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


def error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)
