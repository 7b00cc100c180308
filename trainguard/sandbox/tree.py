"""The base of the two views that need no kernel support. A folder, `root`, represents the file system."""

import os
import shutil
import stat
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from trainguard.sandbox import raw
from trainguard.sandbox.effects import Effect, require_room

SYSTEM = ("/proc", "/sys", "/dev/fd")
_COPIED_ENTRIES, _COPIED_BYTES = 2000, 64 << 20

Listing = dict[str, os.DirEntry[str] | None]
"""For each name in a folder, the operating system's entry if it has one."""


class Location(NamedTuple):
    path: str
    """Absolute and without symlinks, as the script sees it."""
    actual: str
    """What to pass to the operating system."""


class Tree(ABC):
    def __init__(self, scratch: str, shared: Iterable[str]) -> None:
        """The folders in `shared` are not redirected."""
        self.root, self._scratch = os.path.join(scratch, "root"), scratch
        self._shared = frozenset((scratch, *SYSTEM, *shared))

    @abstractmethod
    def create(self) -> str:
        """Returns a temporary folder that native code can write to by its path."""

    @abstractmethod
    def locate(self, path: str, effect: Effect) -> Location:
        """For any effect but reading, the file is made private first. Raises `OSError` or `CannotRedirect`."""

    @abstractmethod
    def for_native_reading(self, path: str) -> str:
        """What to pass to code that is not redirected, and may list the path if it is a folder."""

    @abstractmethod
    def expect_native_reading(self, path: str) -> None:
        """The script asks whether a file exists, as libraries do before they pass its path to native code."""

    @abstractmethod
    def listing(self, path: str) -> Listing: ...

    @abstractmethod
    def remove(self, path: str, function: Callable[[str], None]) -> None:
        """`function` is `os.rmdir`, `os.unlink` or `os.remove`."""

    @abstractmethod
    def rename(self, source: str, target: str, function: Callable[[str, str], None]) -> None:
        """`function` is `os.rename` or `os.replace`."""

    def cwd(self) -> str:
        return self.as_seen(raw.getcwd())

    def in_root(self, path: str) -> str:
        """The place that stands for an absolute path. On Windows each drive and each network share has a folder."""
        drive, rest = os.path.splitdrive(path)
        return self.root + (f"\\UNC{drive[1:]}" if drive[2:] else f"\\{drive[0]}" if drive else "") + rest

    def as_seen(self, actual: str) -> str:
        if not raw.is_within(plain := raw.plain(actual), self.root):
            return actual
        rest = plain[len(self.root) :]
        if not (raw.IS_WINDOWS and rest):
            return rest or os.sep
        drive, _, rest = rest[1:].partition("\\")
        return f"\\\\{rest}" if drive.upper() == "UNC" else f"{drive}:\\{rest}"

    def link_target(self, target: str) -> str:
        """What a symlink in the tree must hold to lead to `target` in the view."""
        return self.in_root(self.as_seen(raw.plain(target))) if os.path.isabs(target) else target

    def is_shared(self, path: str) -> bool:
        return any(raw.is_within(path, folder) for folder in self._shared)

    def make_private(self, path: str, is_wanted: Callable[[str], bool] = lambda path: True) -> None:
        """Copies a file, or the top of a folder's tree, for code that is not redirected."""
        queue, entries, size = deque([path]), _COPIED_ENTRIES, _COPIED_BYTES
        while queue and entries > 0:
            each = queue.popleft()
            with suppress(OSError):
                status = raw.lstat(self.locate(each, Effect.READ if each == path else Effect.READ_LINK).actual)
                if stat.S_ISDIR(status.st_mode):
                    folder = self.locate(each, Effect.MODIFY).path
                    names = [] if self.is_shared(folder) else list(self.listing(folder))
                    entries -= len(names)
                    queue += filter(is_wanted, (os.path.join(folder, name) for name in names))
                elif stat.S_ISREG(status.st_mode) and status.st_size <= size:
                    size -= status.st_size
                    self.locate(each, Effect.MODIFY)

    def _copy(self, path: str, original: str, draft: str, *, with_content: bool) -> None:
        require_room(raw.stat(original).st_size * with_content, path, self._scratch)
        with raw.open_file(original, "rb") as source, raw.open_file(draft, "wb") as copy:
            if with_content:
                shutil.copyfileobj(source, copy)
        copy_status(original, draft)


def copy_status(original: str, copy: str, more_rights: int = 0) -> None:
    status = raw.stat(original)
    raw.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
    raw.chmod(copy, stat.S_IMODE(status.st_mode) | more_rights)
