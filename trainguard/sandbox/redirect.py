"""Redirects Python's file functions to a tree."""

import errno
import io
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from trainguard.inspection.installed import INSTALLED
from trainguard.sandbox import inside, raw
from trainguard.sandbox.effects import CannotRedirect, Effect, of_open, outside_the_view, real_run_error
from trainguard.sandbox.replacing import Replacements
from trainguard.sandbox.session import Session
from trainguard.sandbox.tree import Listing, Location, Tree

Function = Callable[..., Any]

_ONE_PATH = {
    Effect.READ: ("stat", "getxattr", "listxattr", "pathconf"),
    Effect.READ_LINK: ("lstat",),
    Effect.MODIFY: ("chmod", "chown", "utime", "truncate", "chflags", "setxattr", "removexattr", "fchmod", "fchown"),
    Effect.MODIFY_LINK: ("lchmod", "lchown", "lchflags"),
    Effect.CREATE: ("mkdir", "mkfifo", "mknod"),
}
_NOT_FOLLOWING = {Effect.READ: Effect.READ_LINK, Effect.MODIFY: Effect.MODIFY_LINK}
# For each audit event: the effect on each of its first arguments, and the positions of their folders' descriptors.
_EVENTS: dict[str, tuple[tuple[Effect, int | None], ...]] = {
    "open": ((Effect.WRITE, None),),
    "sqlite3.connect": ((Effect.WRITE, None),),
    "os.mkdir": ((Effect.CREATE, 2),),
    "os.remove": ((Effect.REMOVE, 1),),
    "os.rmdir": ((Effect.REMOVE, 1),),
    "os.rename": ((Effect.REMOVE, 2), (Effect.REPLACE, 3)),
    "os.link": ((Effect.MODIFY_LINK, 2), (Effect.CREATE, 3)),
    "os.symlink": ((Effect.READ, None), (Effect.CREATE, 2)),
    **dict.fromkeys(("os.truncate", "os.chflags", "os.setxattr", "os.removexattr"), ((Effect.MODIFY, None),)),
    **{name: ((Effect.MODIFY_LINK, place),) for name, place in (("os.chmod", 2), ("os.chown", 3), ("os.utime", 3))},
}


def replacements(tree: Tree) -> Replacements:
    files = _Files(tree)
    found: Replacements = {
        getattr(raw.system, name): partial(files.with_path, effect)
        for effect, names in _ONE_PATH.items()
        for name in names
        if hasattr(raw.system, name)
    }
    found |= dict.fromkeys((os.remove, os.unlink, os.rmdir), files.remove)
    found |= dict.fromkeys((os.rename, os.replace), files.rename)
    found |= dict.fromkeys((os.chdir, getattr(os, "fchdir", os.chdir)), files.chdir)
    found |= dict.fromkeys((io.open, io.FileIO), files.open)
    return found | {
        os.link: files.link,
        os.symlink: files.symlink,
        os.readlink: files.readlink,
        os.open: files.open_descriptor,
        os.close: files.close,
        os.listdir: files.listdir,
        os.scandir: files.scandir,
        os.getcwd: lambda original: tree.cwd(),
        os.getcwdb: lambda original: os.fsencode(tree.cwd()),
        io.open_code: partial(files.with_path, Effect.READ),
    }


def forbid_other_writes(session: Session) -> None:
    """Ends the check before any write by Python that has not been redirected, as through a reference kept earlier."""

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event not in _EVENTS:
            return
        for (effect, folder), given in zip(_EVENTS[event], args, strict=False):
            effect = of_open(args[2]) if event == "open" else effect
            if effect.only_reads or isinstance(given, int) or (event == "open" and given == os.devnull):
                continue
            path = os.fsdecode(given)
            if event == "sqlite3.connect" and (path in ("", ":memory:") or path.startswith("file:")):
                continue
            if folder is not None and args[folder] not in (None, -1) and not path.startswith("/"):
                inside.refuse(str(outside_the_view(path)))
            path = raw.real_path(raw.absolute(path), follow=effect.follows_link)
            with refusing():
                if not session.allows(path, effect):
                    if error := real_run_error(path, effect):
                        raise raw.error(error, path)
                    raise outside_the_view(path)

    sys.addaudithook(audit)


@contextmanager
def refusing() -> Iterator[None]:
    try:
        yield
    except CannotRedirect as refusal:
        inside.refuse(str(refusal))


def locate(tree: Tree, path: str, effect: Effect) -> Location:
    try:
        return tree.locate(path, effect)
    except CannotRedirect as refusal:
        inside.refuse(str(refusal))


class _Files:
    def __init__(self, tree: Tree) -> None:
        self._tree, self._open = tree, os.open
        self._opened: dict[int, str] = {}
        """The path of each descriptor that `os.open` has opened read-only. It may be the original's descriptor."""

    def with_path(self, effect: Effect, original: Function, /, *args: Any, **options: Any) -> Any:
        path, rest = (args[0], args[1:]) if args else (options.pop("path", options.pop("fd", None)), ())
        if effect is Effect.READ and type(path) is str and path.startswith(INSTALLED) and _is_import():
            return original(path, *rest, **options)
        if isinstance(path, int):
            if not effect.only_reads and original.__name__ != "truncate" and not _is_writable(path):
                if path not in self._opened or original.__name__.startswith("f"):
                    inside.refuse(str(outside_the_view(f"the file with the descriptor {path}")))
                path = self._opened[path]
            else:
                return original(path, *rest, **options)
        effect = effect if options.get("follow_symlinks", True) else _NOT_FOLLOWING[effect]
        name = self._path(path, options.pop("dir_fd", None))
        if effect is Effect.READ:
            self._tree.expect_native_reading(name)
        try:
            return original(locate(self._tree, name, effect).actual, *rest, **options)
        except OSError as error:
            error.filename = os.fspath(path)
            raise

    def remove(self, original: Function, /, path: Any, *, dir_fd: int | None = None) -> None:
        with refusing(), _naming(path):
            self._tree.remove(self._path(path, dir_fd), original)

    def rename(
        self, original: Function, /, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None
    ) -> None:
        with refusing(), _naming(src, dst):
            self._tree.rename(self._path(src, src_dir_fd), self._path(dst, dst_dir_fd), original)

    def link(self, original: Function, /, src: Any, dst: Any, **options: Any) -> None:
        effect = Effect.MODIFY if options.get("follow_symlinks", True) else Effect.MODIFY_LINK
        with _naming(src, dst):
            source = self._locate(src, effect, options.pop("src_dir_fd", None))
            original(source.actual, self._locate(dst, Effect.CREATE, options.pop("dst_dir_fd", None)).actual, **options)

    def symlink(
        self, original: Function, /, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None
    ) -> None:
        link, target = self._locate(dst, Effect.CREATE, dir_fd), os.fsdecode(src)
        with _naming(src, dst):
            target = target if self._tree.is_shared(link.path) else self._tree.link_target(target)
            original(target, link.actual, target_is_directory)

    def readlink(self, original: Function, /, path: Any, **options: Any) -> Any:
        return _like(path, self._tree.as_seen(self.with_path(Effect.READ_LINK, original, path, **options)))

    def open_descriptor(
        self, original: Function, /, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> int:
        effect = of_open(flags)
        location = self._locate(path, effect, dir_fd)
        try:
            descriptor: int = original(location.actual, flags, mode)
        except OSError as error:
            error.filename = os.fspath(path)
            raise
        if effect.only_reads:
            self._opened[descriptor] = location.path
        return descriptor

    def close(self, original: Function, /, fd: int) -> None:
        self._opened.pop(fd, None)
        original(fd)

    def open(self, original: Function, /, file: Any, *args: Any, **options: Any) -> Any:
        if isinstance(file, int):
            self._opened.pop(file, None)
            return original(file, *args, **options)
        name, own = os.fspath(file), options.pop("opener", None)
        if raw.IS_WINDOWS and name and not own and raw.is_device_name(raw.absolute(os.fsdecode(name))):
            return original(file, *args, **options)  # The console uses a different class.

        def opener(_: str, flags: int) -> int:
            descriptor = own(name, flags) if own else self.open_descriptor(self._open, name, flags, 0o666)
            self._opened.pop(descriptor, None)
            return descriptor

        try:  # The audit event of this call names a harmless file, and that of the opener names the private one.
            opened = original(os.devnull, *args, opener=opener, **options)
        except OSError as error:
            error.filename = name if error.filename == os.devnull else error.filename
            raise
        binary: Any = getattr(opened, "buffer", opened)
        getattr(binary, "raw", binary).name = name
        return opened

    def listdir(self, original: Function, /, path: Any = None) -> list[Any]:
        if isinstance(path, int):
            return list(self._listing(self._opened[path]) if path in self._opened else original(path))
        if type(path) is str and path.startswith(INSTALLED) and _is_import():
            return list(original(path))
        return [_like(path, name) for name in self._listing("." if path is None else path)]

    def scandir(self, original: Function, /, path: Any = None) -> Any:
        if isinstance(path, int) and path not in self._opened:
            return original(path)
        given = "" if isinstance(path, int) else os.fspath("." if path is None else path)
        folder = self._opened[path] if isinstance(path, int) else self._locate(given, Effect.READ).path
        listing = self._listing(folder if isinstance(path, int) else given)
        return _Entries(_Entry(name, entry, given, folder) for name, entry in listing.items())

    def chdir(self, original: Function, /, path: Any) -> None:
        """The real working directory is a private folder, so that native code finds the view by relative paths."""
        path = self._opened.get(path, path) if isinstance(path, int) else path
        if not isinstance(path, int) and not stat.S_ISDIR(os.stat(path).st_mode):
            raise raw.error(errno.ENOTDIR, path)
        raw.chdir(path if isinstance(path, int) else self._locate(path, Effect.MODIFY).actual)

    def _listing(self, given: Any) -> Listing:
        with _naming(given):
            return self._tree.listing(self._path(given))

    def _locate(self, given: Any, effect: Effect, folder: int | None = None) -> Location:
        return locate(self._tree, self._path(given, folder), effect)

    def _path(self, given: Any, folder: int | None = None) -> str:
        if not (path := os.fsdecode(given)):
            raise raw.error(errno.ENOENT, given)
        if folder is not None and not path.startswith("/"):
            if folder not in self._opened:
                inside.refuse(str(outside_the_view(path)))
            path = f"{self._opened[folder]}/{path}"
        return path


@contextmanager
def _naming(first: Any, second: Any = None) -> Iterator[None]:
    """An error names the paths as the script has given them."""
    try:
        yield
    except OSError as error:
        error.filename = os.fspath(first)
        if second is not None:
            error.filename2 = os.fspath(second)
        raise


class _Entries:
    def __init__(self, entries: Iterator["_Entry"]) -> None:
        self._entries = entries

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> "_Entry":
        return next(self._entries)

    def __enter__(self) -> "_Entries":
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


class _Entry:
    """An `os.DirEntry` that shows a placeholder as the file that it stands for."""

    def __init__(self, name: str, entry: os.DirEntry[str] | None, given: Any, folder: str) -> None:
        self._seen = os.path.join(folder, name)
        self._plain = None if entry is None or entry.is_symlink() else entry
        self.name = _like(given, name)
        self.path = os.path.join(given, self.name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._seen, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._plain.is_dir() if self._plain else self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._plain.is_file() if self._plain else self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return not self._plain and self._is(stat.S_ISLNK, False)

    def is_junction(self) -> bool:
        return raw.IS_WINDOWS and getattr(self.stat(follow_symlinks=False), "st_reparse_tag", 0) == raw.JUNCTION

    def _is(self, test: Callable[[int], bool], follow_symlinks: bool) -> bool:
        try:
            return test(self.stat(follow_symlinks=follow_symlinks).st_mode)
        except OSError:
            return False


def _like(given: Any, text: str) -> Any:
    return os.fsencode(text) if given is not None and isinstance(os.fspath(given), bytes) else text


def _is_import() -> bool:
    """Importing the libraries takes tens of thousands of calls, which read the installed files directly."""
    return sys._getframe(3).f_code.co_filename.startswith("<frozen importlib")


def _is_writable(descriptor: int) -> bool:
    try:
        import fcntl
    except ImportError:  # Windows changes nothing through a handle that was opened for reading.
        return True
    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR))
