"""The supervisor's answer to each system call that would change a file.

An answer is None to let the kernel run the call, an errno, or 0 for a call that the supervisor has carried out itself.
"""

import errno
import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from trainguard.sandbox import raw
from trainguard.sandbox.effects import Effect, outside_the_view, real_run_error, require_room
from trainguard.sandbox.link_tree import LinkTree
from trainguard.sandbox.seccomp import Call
from trainguard.sandbox.session import Session

_SHARED_MEMORY = "/dev/shm"
_MAX_MOVED_BYTES = 1 << 30
"""An overlay can rename an existing folder only by copying it. For a larger one, a link tree is used."""


class NeedsLinkTree(Exception):
    """The overlay cannot redirect a write, but a link tree may be able to."""


class LinkTreeGate:
    """Copies files on write for programs and native code, which reach the tree by relative paths."""

    def __init__(self, session: Session) -> None:
        self._session, self._tree = session, LinkTree(session.scratch, session.caches.folders)
        self._segments: set[str] = set()
        """Shared memory that the check's processes have created. The C library finds it by a fixed path."""

    def judge(self, call: Call) -> int | None:
        for given, effect in call.paths():
            path = raw.real_path(given, follow=effect.follows_link, process=call.process)
            if effect.only_reads:  # A program that enters an original folder could write nothing there.
                is_placeholder = raw.is_within(given, self._tree.root) and not raw.is_within(path, self._tree.root)
                if is_placeholder and stat.S_ISDIR(raw.mode_of(path)):
                    self._tree.locate(given, Effect.MODIFY)
                continue
            is_allowed = self._is_allowed(call, path, effect)
            # The kernel would follow a placeholder to the original, or treat a folder's placeholder as a file.
            needs_folder = effect is Effect.REPLACE or call.removes_folder
            if raw.is_within(given, self._session.scratch) and (needs_folder or not is_allowed):
                self._tree.locate(given, effect)
                path = raw.real_path(given, follow=effect.follows_link, process=call.process)
                is_allowed = self._is_allowed(call, path, effect)
            if not is_allowed:
                seen = self._tree.locate(path, Effect.READ_LINK).actual
                if bool(raw.mode_of(seen)) == bool(raw.mode_of(path)) and (error := real_run_error(path, effect)):
                    return error
                raise outside_the_view(path)
        return None

    def close(self) -> None:
        for segment in self._segments:
            with suppress(OSError):
                raw.unlink(segment)

    def _is_allowed(self, call: Call, path: str, effect: Effect) -> bool:
        if path.rpartition("/")[0] == _SHARED_MEMORY and not raw.mode_of(path) and "mkdir" not in call.name:
            if effect in (Effect.CREATE, Effect.WRITE):
                self._segments.add(path)
            return effect not in (Effect.OVERWRITE, Effect.REPLACE)
        return path in self._segments or self._session.allows(path, effect)


class OverlayGate:
    """Finds the writes that the overlay would fail, and carries out the renames that it cannot."""

    def __init__(self, session: Session, covered: list[str]) -> None:
        self._session, self._covered = session, covered
        self._descriptor = os.open(f"/proc/{session.worker}/root", os.O_PATH)
        self._root = f"/proc/self/fd/{self._descriptor}"
        """The view, from outside. A path below it must have no symlinks, as an absolute one would lead out of it."""
        knows_all_users = Path(f"/proc/{session.worker}/uid_map").read_text().split()[-1] == str(2**32 - 1)
        self._only_owner = None if knows_all_users else (os.geteuid(), os.getegid())

    def judge(self, call: Call) -> int | None:
        private = []
        for given, effect in call.paths():
            path = raw.real_path(given, follow=effect.follows_link, root=self._root, process=call.process)
            if self._session.allows(path, effect):
                continue
            folder = next((each for each in self._covered if raw.is_within(path, each)), None)
            is_mount_point = path == folder and effect in (Effect.REMOVE, Effect.REPLACE)
            if folder is None or is_mount_point or not self._can_copy_up(path, folder, effect):
                if error := real_run_error(path, effect):
                    return error
                raise NeedsLinkTree(path)
            if effect in (Effect.WRITE, Effect.MODIFY) and self._is_unchanged(path):
                require_room(raw.stat(path).st_size, path, self._session.scratch)
            private.append(path)
        has_flags = call.name == "renameat2" and call.arguments[4] & 0xFFFFFFFF
        if call.name.startswith("rename") and len(private) == 2:
            return None if has_flags and raw.mode_of(self._root + private[1]) else self._rename(*private)
        return None

    def close(self) -> None:
        os.close(self._descriptor)

    def _can_copy_up(self, path: str, folder: str, effect: Effect) -> bool:
        """A user namespace knows only one user and one group. Files of any other cannot be copied up."""
        if effect is Effect.CREATE and raw.mode_of(self._root + path):
            return True
        while self._only_owner and path != folder:
            with suppress(OSError):
                status = raw.lstat(self._root + path)
                if (status.st_uid, status.st_gid) != self._only_owner:
                    return False
            path = path.rpartition("/")[0]
        return True

    def _is_unchanged(self, path: str) -> bool:
        with suppress(OSError):
            return raw.stat(path).st_ctime_ns == raw.lstat(self._root + path).st_ctime_ns
        return False

    def _rename(self, source: str, target: str) -> int:
        moved, place = Path(self._root + source), Path(self._root + target)
        try:
            moved.rename(place)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
        else:
            return 0
        if raw.is_within(target, source):
            return errno.EINVAL
        is_folder = stat.S_ISDIR(moved.lstat().st_mode)
        inside = [Path(top, name) for top, _, names in os.walk(moved) for name in names] if is_folder else [moved]
        if sum(each.lstat().st_size for each in inside) > _MAX_MOVED_BYTES:
            raise NeedsLinkTree(source)
        if raw.mode_of(str(place)):
            place.rmdir() if is_folder else place.unlink()
        try:
            shutil.move(moved, place)
        except OSError:
            raise NeedsLinkTree(source) from None
        return 0
