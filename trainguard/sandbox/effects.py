"""What a call does to the file that it names."""

import errno
import os
import shutil
from enum import Enum, auto

from trainguard.sandbox import raw

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | getattr(os, "O_TEMPORARY", 0)
_ALWAYS_COPIED_BYTES = 64 << 20


class Effect(Enum):
    READ = auto()
    READ_LINK = auto()
    """As `READ`, but a symlink at the end of the path is not followed."""
    WRITE = auto()
    """Changes a part of the file, or creates it."""
    OVERWRITE = auto()
    """Discards the file's content, or creates it."""
    MODIFY = auto()
    """Changes the content or the metadata of an existing file."""
    MODIFY_LINK = auto()
    CREATE = auto()
    """Fails if the path exists."""
    REMOVE = auto()
    REPLACE = auto()
    """The destination of a rename."""

    @property
    def follows_link(self) -> bool:
        return self in (Effect.READ, Effect.WRITE, Effect.OVERWRITE, Effect.MODIFY)

    @property
    def only_reads(self) -> bool:
        return self in (Effect.READ, Effect.READ_LINK)


class CannotRedirect(Exception):
    """The view cannot redirect a write. The message completes "the script was stopped, as it"."""


def of_open(flags: int) -> Effect:
    if not flags & WRITE_FLAGS:
        return Effect.READ_LINK if flags & getattr(os, "O_NOFOLLOW", 0) else Effect.READ
    if not flags & os.O_CREAT:
        return Effect.MODIFY
    return Effect.CREATE if flags & os.O_EXCL else Effect.OVERWRITE if flags & os.O_TRUNC else Effect.WRITE


def real_run_error(path: str, effect: Effect) -> int:
    """The errno with which the call would fail in a real run too, or 0. Such a call changes nothing."""
    exists, folder = bool(raw.mode_of(path)), os.path.dirname(path)
    if exists and effect is Effect.CREATE:
        return errno.EEXIST
    if not exists and (effect in (Effect.MODIFY, Effect.MODIFY_LINK, Effect.REMOVE) or not raw.mode_of(folder)):
        return errno.ENOENT
    changes_folder = not exists or effect in (Effect.REMOVE, Effect.REPLACE)
    return 0 if raw.access(folder if changes_folder else path, os.W_OK) else errno.EACCES


def require_room(size: int, path: str, scratch: str) -> None:
    """A private copy may take half of the free space in the temporary folder."""
    if size > _ALWAYS_COPIED_BYTES and size > shutil.disk_usage(scratch).free // 2:
        raise CannotRedirect(
            f"opens {path} for writing, and there is no room for a private copy ({size / 2**30:.1f} GiB). "
            "Open it read-only, or set TMPDIR to a folder with more room"
        )


def outside_the_view(path: str) -> CannotRedirect:
    return CannotRedirect(f"writes to {path} in a way that cannot be redirected on this system. Nothing was written")
