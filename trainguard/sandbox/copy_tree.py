"""A copy-on-write view of the file system that needs no symlinks, for Windows.

`root` holds what has been written, and the folders that lead to it. A name that is not there is looked up in the
original folder, unless the private folder has a note for it. An empty note says that the original has been deleted.
Any other names the original that has been moved there, so a rename copies nothing.

Unknown native code finds a file by a relative path only if it has been copied: the first 2,000 entries and 64 MiB below
the working directory, and up to 16 files of 16 MiB in each folder that Python has just asked for. By an absolute path
it reads the original, as do programs other than Python.
"""

import errno
import os
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from threading import get_native_id

from trainguard.sandbox import raw
from trainguard.sandbox.effects import Effect
from trainguard.sandbox.tree import SYSTEM, Listing, Location, Tree, copy_status

_NOTES = ".trainguard-notes"
_EXPECTED_FILES, _EXPECTED_BYTES = 16, 16 << 20


@dataclass
class _Node:
    """A name in the view, as it was when it was looked up."""

    path: str
    parent: "_Node | None"
    private: str
    """Where its private version is, or would be. In a shared folder, that is the path itself."""
    original: str
    """The path of the original. Empty if it cannot have one."""
    is_private: bool = False

    @property
    def is_shared(self) -> bool:
        return self.private == self.path

    @property
    def actual(self) -> str:
        return raw.unlimited(self.original if self.original and not self.is_private else self.private)

    @cached_property
    def kind(self) -> int:
        return raw.kind_of(self.actual)

    def look_for_private(self) -> None:
        if kind := raw.kind_of(raw.unlimited(self.private)):
            self.is_private, self.kind = True, kind

    @property
    def note(self) -> str:
        folder, name = os.path.split(self.private)
        return raw.unlimited(os.path.join(folder, _NOTES, name))


class CopyTree(Tree):
    def __init__(self, scratch: str, shared: Iterable[str]) -> None:
        super().__init__(scratch, shared)
        self._tops = frozenset(map(os.path.normcase, self._shared))
        self._expected: Counter[str] = Counter()
        self._real_folders: set[str] = set()
        """Asking for a file's status is slow on Windows, and most paths lead through the same few folders."""

    def create(self) -> str:
        """Native code finds only private files by a relative path, so the working directory's small ones are copied."""
        raw.mkdir(self.root)
        raw.mkdir(temporary := os.path.join(self._scratch, "tmp"))
        self.make_private(self.cwd(), _may_be_data)
        return temporary

    def locate(self, path: str, effect: Effect) -> Location:
        ends_in_slash = path.endswith(("/", os.sep))
        node = self._find(path, follow=effect.follows_link or (effect.only_reads and ends_in_slash))
        if effect.only_reads or node.is_shared:
            return Location(node.path, node.actual)
        if node.kind and effect is Effect.CREATE:
            raise raw.error(errno.EEXIST, path)
        if node.kind not in (0, stat.S_IFREG, stat.S_IFDIR):
            return Location(node.path, node.actual)
        if node.kind:
            self._copy_up(node, with_content=effect is not Effect.OVERWRITE)
        elif node.parent is not None and node.parent.kind == stat.S_IFDIR:
            self._prepare_folder(node)
        return Location(node.path, raw.unlimited(node.private))

    def for_native_reading(self, path: str) -> str:
        """A folder that has been changed is split over two places, so native code needs a full copy."""
        node = self._find(path, follow=True)
        if node.kind == stat.S_IFDIR and node.is_private and node.original:
            if _is_unchanged(node.private, node.original):
                return node.original
            for each in self._below(node):
                self._copy_up(each)
        return node.actual

    def expect_native_reading(self, path: str) -> None:
        """A few small files of each folder are copied, such as a tokenizer's."""
        with suppress(OSError):
            node = None if os.path.isabs(path) else self._find(path, follow=True)
            if node and not node.is_private and node.kind == stat.S_IFREG:
                folder = os.path.dirname(node.path)
                if self._expected[folder] < _EXPECTED_FILES and raw.stat(node.actual).st_size <= _EXPECTED_BYTES:
                    self._expected[folder] += 1
                    self._copy_up(node)

    def listing(self, path: str) -> Listing:
        return self._listing(self._find(path, follow=True))

    def remove(self, path: str, function: Callable[[str], None]) -> None:
        if (node := self._find(path, follow=False)).is_shared:
            return function(node.actual)
        is_either = raw.IS_WINDOWS and node.kind == stat.S_IFLNK
        self._require_removable(node, as_folder=function.__name__ == "rmdir" and not is_either)
        self._prepare_folder(node)
        return self._clear(node)

    def rename(self, source: str, target: str, function: Callable[[str, str], None]) -> None:
        old, new = self._find(source, follow=False), self._find(target, follow=False)
        is_folder = old.kind == stat.S_IFDIR
        if old.is_shared and new.is_shared:
            return function(old.actual, new.actual)
        if not old.kind or new.parent is None or not new.parent.kind:
            raise raw.error(errno.ENOENT, source)
        if raw.is_within(new.path, old.path):
            if len(new.path) > len(old.path):
                raise raw.error(errno.EINVAL, source)
            return None
        if new.kind and raw.IS_WINDOWS and (function.__name__ == "rename" or new.kind == stat.S_IFDIR):
            raise raw.error(errno.EEXIST if function.__name__ == "rename" else errno.EACCES, source)
        if new.kind:
            self._require_removable(new, as_folder=is_folder and not raw.IS_WINDOWS)
        self._prepare_folder(old)
        self._prepare_folder(new)
        if new.is_shared:  # A shared folder has no notes.
            for each in (old, *self._below(old)):
                self._copy_up(each)
        if new.kind and (is_folder or not old.is_private):
            self._clear(new)
        if old.is_private:
            raw.replace(old.actual, raw.unlimited(new.private))
        self._write_note(new, old.original if is_folder or not old.is_private else "")
        return self._write_note(old, "")

    def _find(self, path: str, *, follow: bool, links: int = 0) -> _Node:
        absolute = self.as_seen(raw.absolute(path, self.cwd))
        if raw.is_device_name(absolute):
            return _Node(absolute, None, absolute, "", True)
        top, pending = raw.split(absolute)
        node = _Node(top, None, self.in_root(top), top)
        node.look_for_private()
        while pending:
            name = pending.pop(0)
            if node.kind not in (0, stat.S_IFDIR) or (name == ".." and not node.kind):
                raise raw.error(errno.ENOTDIR if node.kind and not raw.IS_WINDOWS else errno.ENOENT, path)
            node = (node.parent or node) if name == ".." else self._child(node, name)
            if pending and not node.is_private and node.original in self._real_folders:
                node.kind = stat.S_IFDIR
            elif not node.is_private and node.kind == stat.S_IFDIR:
                self._real_folders.add(node.original)
            if node.path in SYSTEM:
                return _Node(whole := os.path.join(node.path, *pending), None, whole, "", True)
            if node.kind == stat.S_IFLNK and (pending or follow):
                if links >= raw.MAX_LINKS:
                    raise raw.error(errno.ELOOP, path)
                target = os.path.join(os.path.dirname(node.path), raw.readlink(node.actual), *pending)
                return self._find(target, follow=follow, links=links + 1)
        return node

    def _child(self, folder: _Node, name: str) -> _Node:
        name = raw.long_name(folder.original or folder.private, name)
        path = os.path.join(folder.path, name)
        if folder.is_shared or os.path.normcase(path) in self._tops:
            return _Node(path, folder, path, "", True)
        original = folder.original and os.path.join(folder.original, name)
        node = _Node(path, folder, os.path.join(folder.private, name), original)
        if folder.is_private:
            node.look_for_private()
            if raw.kind_of(node.note):
                with raw.open_file(node.note, "rb") as note:
                    node.original = os.fsdecode(note.read())
        return node

    def _listing(self, node: _Node) -> Listing:
        if node.is_shared or not node.is_private:
            return {entry.name: entry for entry in raw.scandir(node.actual)}
        private = list(raw.scandir(node.actual))
        found = {os.path.normcase(entry.name): (entry.name, entry) for entry in _entries(node.original)}
        for note in _entries(os.path.join(node.private, _NOTES)):
            found.pop(os.path.normcase(note.name), None)
        found |= {os.path.normcase(entry.name): (entry.name, entry) for entry in private if entry.name != _NOTES}
        notes = _entries(os.path.join(node.private, _NOTES))
        moved = [note.name for note in notes if os.path.normcase(note.name) not in found]
        listing = dict(found.values()) | {name: None for name in moved if self._child(node, name).kind}
        return dict(sorted(listing.items(), key=lambda item: item[0].upper()))  # As NTFS lists them.

    def _below(self, node: _Node) -> Iterator[_Node]:
        for name in self._listing(node) if node.kind == stat.S_IFDIR and not node.is_shared else ():
            yield (child := self._child(node, name))
            yield from self._below(child)

    def _require_removable(self, node: _Node, *, as_folder: bool) -> None:
        if not node.kind:
            raise raw.error(errno.ENOENT, node.path)
        if as_folder != (node.kind == stat.S_IFDIR):
            raise raw.error(errno.ENOTDIR if as_folder else errno.EACCES if raw.IS_WINDOWS else errno.EISDIR, node.path)
        if as_folder and self._listing(node):
            raise raw.error(errno.ENOTEMPTY, node.path)

    def _prepare_folder(self, node: _Node) -> None:
        """Call before the node is added to its folder or removed from it. A private folder is always writable."""
        if (folder := node.parent) is None or (
            raw.kind_of(folder.original) and not raw.access(folder.original, os.W_OK)
        ):
            raise raw.error(errno.EACCES, node.path)
        self._copy_up(folder)

    def _copy_up(self, node: _Node, *, with_content: bool = True) -> None:
        if node.is_private or node.kind not in (stat.S_IFREG, stat.S_IFDIR):
            return
        private = raw.unlimited(node.private)
        if node.parent is None:
            raw.make_folders(private)
        elif node.kind == stat.S_IFDIR:
            self._copy_up(node.parent)
            with suppress(FileExistsError):
                raw.mkdir(private)
                copy_status(node.actual, private, stat.S_IRWXU)
        else:
            self._copy_up(node.parent)
            self._copy(node.path, node.actual, draft := self._draft(), with_content=with_content)
            with suppress(FileExistsError):
                if not raw.kind_of(private):  # Or another process was faster.
                    raw.rename(draft, private)
        node.is_private = True

    def _clear(self, node: _Node) -> None:
        """Removes a file or an empty folder from the view."""
        if node.is_private and node.kind != stat.S_IFDIR:
            raw.unlink(node.actual)
        elif node.is_private:
            self._write_note(node, "")  # Without its notes the folder would show the original's files again.
            for note in _entries(notes := os.path.join(node.private, _NOTES)):
                raw.unlink(raw.unlimited(note.path))
            with suppress(FileNotFoundError):
                raw.rmdir(raw.unlimited(notes))
            raw.rmdir(node.actual)
        self._write_note(node, "")

    def _write_note(self, node: _Node, original: str) -> None:
        original = original if raw.kind_of(raw.unlimited(original)) else ""
        if not node.is_shared and (original or raw.kind_of(raw.unlimited(node.original))):
            raw.make_folders(os.path.dirname(node.note))
            with raw.open_file(node.note, "wb") as note:
                note.write(os.fsencode(original))

    def _draft(self) -> str:
        return os.path.join(self._scratch, f"draft-{get_native_id()}-{os.urandom(4).hex()}")


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return list(raw.scandir(raw.unlimited(folder))) if folder else []
    return []


def _is_unchanged(private: str, original: str) -> bool:
    """An unchanged copy has the size and the modification time of its original."""
    try:
        copy, real = raw.lstat(raw.unlimited(private)), raw.lstat(raw.unlimited(original))
    except OSError:
        return False
    if stat.S_ISDIR(copy.st_mode):
        return all(_is_unchanged(each.path, os.path.join(original, each.name)) for each in _entries(private))
    return (copy.st_size, copy.st_mtime_ns) == (real.st_size, real.st_mtime_ns)


def _may_be_data(path: str) -> bool:
    is_environment = raw.kind_of(os.path.join(path, "pyvenv.cfg")) or raw.kind_of(os.path.join(path, "conda-meta"))
    return not (is_environment or os.path.basename(path).startswith((".", "__pycache__")))
