"""Records what a check's own processes do to files, and afterwards undoes it in the run's output folders.

A script may write there before it tells which folder that is, and may read back what it wrote. So each write goes
through, and what it replaces is kept beside it. A snapshot of the folder would also undo a real run's writes.
"""

import json
import os
import shutil
import sys
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from trainguard.compat.patcher import Patcher
from trainguard.runtime.after_import import after_import

_KEPT = ".trainguard-kept-"
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_EVENTS = frozenset({"open", "os.truncate", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "shutil.rmtree"})
_CACHES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "XDG_CACHE_HOME")
# They open their file past Python's audit hook: module, function, and the place and name of the file's argument.
_NATIVE_WRITERS = (
    ("torch.serialization", "_open_zipfile_writer", 0, "name_or_buffer"),
    ("safetensors.torch", "serialize_file", 1, "filename"),
    ("tokenizers", "Tokenizer.save", 1, "path"),
)


class _Entry(NamedTuple):
    action: str
    """`protect`, `new`, `written` (`other` is a copy), `removed` (`other` is the original), or `moved` (to `other`)."""
    path: str
    other: str = ""


@contextmanager
def undoing_writes() -> Iterator["WriteJournal"]:
    with tempfile.TemporaryDirectory(prefix="trainguard-") as folder:
        journal = WriteJournal(Path(folder))
        try:
            yield journal
        finally:
            journal.undo()


class WriteJournal:
    """Any number of processes may add to the one in a folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._file = folder, folder / "journal"
        self._own = threading.local()
        self._safe: set[Path] = set()
        """What this process has made, or has kept the original of."""
        caches: list[str | Path] = [Path.home() / ".cache", *filter(None, map(os.environ.get, _CACHES))]
        self._left_alone = [Path(os.path.realpath(path)) for path in [*caches, folder]]

    def protect(self, folder: str | Path) -> None:
        with self._unrecorded():
            self._add("protect", os.path.realpath(folder))

    def holds_files(self, name: str) -> bool:
        """Whether this is in an output folder in which there is something to lose."""
        path = Path(os.path.realpath(name))
        folders = [Path(entry.path) for entry in self._entries() if entry.action == "protect"]
        inside = [folder for folder in folders if path.is_relative_to(folder) and not Path.cwd().is_relative_to(folder)]
        return any(folder.is_dir() and any(folder.iterdir()) for folder in inside)

    def record(self, patcher: Patcher, unless: Callable[[], bool] = bool) -> None:
        """Until the patcher is undone. Python cannot remove an audit hook, so no training process may call this."""

        def audit(event: str, args: tuple[Any, ...]) -> None:
            if event in _EVENTS and patcher.is_on and not (getattr(self._own, "busy", False) or unless()):
                with self._unrecorded():
                    self._before(event, args)

        def write(place: int, keyword: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            audit("open", (args[place] if place < len(args) else kwargs.get(keyword), "w", _WRITING))
            return original(*args, **kwargs)

        def patch(name: str, place: int, keyword: str, module: Any) -> None:
            owner, _, function = name.rpartition(".")
            if patcher.is_on:
                patcher.wrap(getattr(module, owner) if owner else module, function, partial(write, place, keyword))

        sys.addaudithook(audit)
        for module, name, place, keyword in _NATIVE_WRITERS:
            after_import(module, partial(patch, name, place, keyword))

    def undo(self) -> None:
        """Where no output folder was ever named, whatever was replaced or removed anywhere is put back."""
        entries = self._entries()
        folders = [Path(entry.path) for entry in entries if entry.action == "protect"]
        with self._unrecorded():
            for entry in reversed(entries):
                paths = [Path(entry.path), *([Path(entry.other)] if entry.action == "moved" else [])]
                touches = any(_overlap(path, folder) for path in paths for folder in folders)
                if touches or (not folders and entry.action != "new"):
                    _reverse(entry)
                elif entry.action in ("written", "removed"):
                    _delete(Path(entry.other))

    def _before(self, event: str, args: tuple[Any, ...]) -> None:
        if not isinstance(args[0], str | bytes | os.PathLike) or (event == "open" and not args[2] & _WRITING):
            return
        if event in ("os.remove", "os.rmdir", "shutil.rmtree", "os.mkdir") and args[-1] not in (-1, None):
            return  # Relative to a descriptor, as inside `shutil.rmtree`.
        path, target = _absolute(args[0]), _absolute(args[1 if event == "os.rename" else 0])
        if self._is_left_alone(path) and self._is_left_alone(target):
            return
        if event == "os.rename":
            self._before_move(path, target)
        elif event in ("os.remove", "os.rmdir", "shutil.rmtree"):
            self._before_removal(event, path)
        elif not os.path.lexists(path):
            self._add("new", path)
            self._safe.add(path)
        elif event != "os.mkdir" and path.is_file() and path not in self._safe:
            self._add("written", path, shutil.copy2(path, _beside(path)))
            self._safe.add(path)

    def _is_left_alone(self, path: Path) -> bool:
        return "__pycache__" in path.parts or any(map(path.is_relative_to, self._left_alone))

    def _before_move(self, source: Path, target: Path) -> None:
        if target.is_file() and target not in self._safe:  # It must stay where it is, as the move may fail.
            self._add("removed", target, shutil.copy2(target, _beside(target), follow_symlinks=False))
        if source in self._safe and not source.is_dir():
            self._add("new", target)
            self._safe.add(target)
        else:
            self._add("moved", source, target)
            self._safe = {path for path in self._safe if not (_overlap(path, source) or _overlap(path, target))}

    def _before_removal(self, event: str, path: Path) -> None:
        """The original is moved aside, and something empty is left in its place to be removed."""
        if not os.path.lexists(path) or path in self._safe:
            return
        is_folder = path.is_dir() and not path.is_symlink()
        if is_folder == (event == "os.remove"):
            return  # It will fail.
        if event == "os.rmdir" and any(not child.name.startswith(_KEPT) for child in path.iterdir()):
            return
        self._add("removed", path, path.rename(_beside(path)))
        path.mkdir() if is_folder else path.touch()

    def _add(self, action: str, path: str | Path, other: str | Path = "") -> None:
        with self._file.open("a") as file:
            file.write(json.dumps([action, str(path), str(other)]) + "\n")

    def _entries(self) -> list[_Entry]:
        return (
            [_Entry(*json.loads(line)) for line in self._file.read_text().splitlines()] if self._file.exists() else []
        )

    @contextmanager
    def _unrecorded(self) -> Iterator[None]:
        self._own.busy = True
        try:
            yield
        finally:
            self._own.busy = False


def _reverse(entry: _Entry) -> None:
    path, other = Path(entry.path), Path(entry.other)
    if entry.action == "new":
        with suppress(OSError):  # A folder stays if something else has written into it.
            path.rmdir() if path.is_dir() else path.unlink()
    elif entry.action == "protect" or not os.path.lexists(other):
        return
    elif entry.action == "written":
        shutil.copy2(other, path)
        other.unlink()
    elif entry.action == "removed":
        _delete(path)
        other.rename(path)
    elif not os.path.lexists(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(other, path)


def _overlap(first: Path, second: Path) -> bool:
    return first.is_relative_to(second) or second.is_relative_to(first)


def _delete(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)


def _absolute(name: Any) -> Path:
    """With its folder's links resolved, but not its own."""
    path = Path(os.fsdecode(name))
    return Path(os.path.realpath(path)) if path.name in ("", "..") else Path(os.path.realpath(path.parent), path.name)


def _beside(path: Path) -> Path:
    return path.with_name(f"{_KEPT}{uuid.uuid4().hex[:8]}-{path.name[:100]}")
