"""A copy-on-write view of the file system that needs no kernel support.

`root` stands for `/`. An entry that has not been changed is a placeholder: a symlink to the original. Before a write,
the folders on its path become private folders of placeholders, and the file becomes a private copy. So deleting or
renaming touches only a placeholder, and all processes share the view through the file system alone.

Unknown native code that is given an absolute path reads the original. Programs other than Python see unchanged files as
symlinks, except for the first 2,000 entries and 64 MiB below each path on their command line. A file that is opened for
writing is copied, and the check stops if that would take over half of the free temporary space.
"""

import errno
import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from threading import get_native_id

from trainguard.sandbox import raw
from trainguard.sandbox.effects import Effect
from trainguard.sandbox.tree import SYSTEM, Listing, Location, Tree, copy_status

_PLACEHOLDER = "/././"
"""A placeholder's target starts with this. Any other absolute symlink in the tree starts with its root."""
_PENDING = ".trainguard-pending"


class LinkTree(Tree):
    def create(self) -> str:
        self._fill(self.root, "")
        temporary, short = self.locate(tempfile.gettempdir(), Effect.MODIFY).actual, f"{self._scratch}/tmp"
        raw.symlink(os.path.relpath(temporary, self._scratch), short)  # The path of a socket must be short.
        return short

    def locate(self, path: str, effect: Effect) -> Location:
        absolute = self.as_seen(path) if path.startswith("/") else f"{self.cwd()}/{path}"
        follows = effect.follows_link or (effect.only_reads and path.endswith("/"))
        pending = [name for name in reversed(absolute.split("/")) if name not in ("", ".")]
        stack, links, is_placeholder = [Location("", self.root)], 0, False
        while pending:
            name, parent, is_placeholder = pending.pop(), stack[-1], False
            seen, entry = f"{parent.path}/{name}", f"{parent.actual}/{name}"
            if name == ".." or seen == self.root:
                del stack[max(1, len(stack) - 1) if name == ".." else 1 :]
            elif seen in SYSTEM:
                return Location(*["/".join([seen, *reversed(pending)])] * 2)
            elif seen in self._shared:
                stack.append(Location(seen, seen))
            elif (target := self._target(entry)) and target.startswith(_PLACEHOLDER):
                actual, is_placeholder = target[len(_PLACEHOLDER) - 1 :], True
                if pending and not effect.only_reads and stat.S_ISDIR(raw.mode_of(actual)):
                    actual = self._copy_folder(entry, actual)
                stack.append(Location(seen, actual))
            elif target and (pending or follows):
                if (links := links + 1) > raw.MAX_LINKS:
                    raise raw.error(errno.ELOOP, path)
                del stack[1 if target.startswith("/") else len(stack) :]
                pending += [part for part in reversed(self.as_seen(target).split("/")) if part not in ("", ".")]
            else:
                stack.append(Location(seen, entry))
        found = stack[-1]
        if not effect.only_reads and len(stack) > 1:
            found = self._for_writing(found, stack[-2], effect, is_placeholder=is_placeholder)
        return Location(found.path or "/", found.actual + "/" * (follows and path.endswith("/")))

    def for_native_reading(self, path: str) -> str:
        return self.locate(path, Effect.READ).actual if path.startswith("/") else path  # The process is in the tree.

    def expect_native_reading(self, path: str) -> None:
        """Its placeholder leads to it."""

    def listing(self, path: str) -> Listing:
        return {entry.name: entry for entry in raw.scandir(self.locate(path, Effect.READ).actual)}

    def remove(self, path: str, function: Callable[[str], None]) -> None:
        function(self.locate(path, Effect.REMOVE).actual)

    def rename(self, source: str, target: str, function: Callable[[str, str], None]) -> None:
        function(self.locate(source, Effect.REMOVE).actual, self.locate(target, Effect.REPLACE).actual)

    def _for_writing(self, found: Location, parent: Location, effect: Effect, *, is_placeholder: bool) -> Location:
        entry = Location(found.path, self.root + found.path)
        mode = raw.mode_of(found.actual)
        if not mode or effect is Effect.REMOVE:  # A private folder is writable even where its original is not.
            folder = parent.path or "/"
            if raw.mode_of(folder) and not raw.access(folder, os.W_OK) and not self.is_shared(folder):
                raise raw.error(errno.EACCES if mode or effect is not Effect.REMOVE else errno.ENOENT, found.path)
        if not is_placeholder:
            return found
        if not mode:  # Another program has deleted the original.
            with suppress(FileNotFoundError):
                raw.unlink(entry.actual)
        elif stat.S_ISDIR(mode) and effect is not Effect.CREATE:
            self._copy_folder(entry.actual, found.actual)
        elif effect in (Effect.WRITE, Effect.OVERWRITE, Effect.MODIFY, Effect.MODIFY_LINK):
            if not stat.S_ISREG(mode):
                return found
            self._copy_file(entry, found.actual, with_content=effect is not Effect.OVERWRITE)
        return entry

    def _target(self, entry: str) -> str | None:
        """A symlink's target. None for any other entry, and for a missing one."""
        try:
            return raw.readlink(entry)
        except FileNotFoundError:
            if entry.startswith(self.root) and raw.mode_of(entry + _PENDING):
                with suppress(OSError):  # Another process is between the last two steps of `_copy_folder`.
                    raw.rename(entry + _PENDING, entry)
        except OSError:
            pass
        return None

    def _copy_folder(self, entry: str, original: str) -> str:
        """There is no lock. Of several processes that copy one folder, only one can unlink its placeholder."""
        draft = self._draft(entry)
        self._fill(draft, original)
        try:
            raw.rename(draft, entry + _PENDING)
            draft = entry + _PENDING
        except OSError:
            self._discard(draft)
        with suppress(OSError):
            raw.unlink(entry)
        try:
            raw.rename(entry + _PENDING, entry)
        except OSError:
            self._discard(draft)
        return entry

    def _fill(self, folder: str, original: str) -> None:
        entries = []
        with suppress(PermissionError):
            entries = [each for each in raw.scandir(original or "/") if each.path != self._scratch]
        raw.mkdir(folder)
        for each in entries:
            with suppress(FileNotFoundError):
                is_link = each.is_symlink()
                target = self.link_target(raw.readlink(each.path)) if is_link else _PLACEHOLDER + each.path[1:]
                raw.symlink(target, f"{folder}/{each.name}")
        copy_status(original or "/", folder, stat.S_IRWXU)

    def _copy_file(self, entry: Location, original: str, *, with_content: bool) -> None:
        self._copy(entry.path, original, draft := self._draft(entry.actual), with_content=with_content)
        if stat.S_ISLNK(raw.mode_of(entry.actual)):
            raw.rename(draft, entry.actual)
        else:  # Another process was faster.
            raw.unlink(draft)

    def _draft(self, entry: str) -> str:
        return f"{entry.rpartition('/')[0]}/{_PENDING}-{get_native_id()}"

    def _discard(self, folder: str) -> None:
        with suppress(OSError):
            for each in raw.scandir(folder):
                raw.unlink(each.path)
            raw.rmdir(folder)
