"""Records what a check's own processes do to files, and afterwards undoes it in the run's output folders.

A script may write there before it tells which folder that is, and may read back what it wrote. So each write goes
through, and what it replaces is kept. A snapshot of the folder would also undo a real run's writes.
"""

import json
import os
import shutil
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from trainguard.compat.patcher import Patcher
from trainguard.preflight.harmless.audit import listen
from trainguard.runtime.after_import import after_import

_KEPT = ".trainguard-kept-"
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_REMOVALS = ("os.remove", "os.rmdir", "shutil.rmtree")
_EVENTS = ("open", "os.truncate", "os.chmod", "sqlite3.connect", "os.mkdir", "os.rename", *_REMOVALS)
_ALWAYS_KEPT_BYTES = 64 << 20
"""A larger file may be a data set that is only opened for writing, so it is copied only if it may be output."""
# They open their file past Python's audit hook: module, function, and the place and name of the file's argument.
_NATIVE_WRITERS = (
    ("torch.serialization", "_open_zipfile_writer", 0, "name_or_buffer"),
    ("safetensors.torch", "serialize_file", 1, "filename"),
    ("tokenizers", "Tokenizer.save", 1, "path"),
    ("pyarrow.parquet.core", "ParquetWriter.__init__", 1, "where"),
    ("pandas", "DataFrame.to_parquet", 1, "path"),
)


class _Entry(NamedTuple):
    action: str
    """`protect`, `new`, `written` (`other` is a copy), `removed` (`other` is the original), or `moved` (to `other`)."""
    path: str
    other: str = ""


@contextmanager
def undoing_writes() -> Iterator["WriteJournal"]:
    journal = WriteJournal(Path(tempfile.mkdtemp(prefix="trainguard-")))
    try:
        yield journal
    finally:
        journal.undo()
        shutil.rmtree(journal.folder, ignore_errors=True)  # Not if that has failed, as originals may be in it.


class WriteJournal:
    """Any number of processes may add to the one in a folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._file = folder, folder / "journal"
        self._own, self._recorded, self._start = threading.local(), False, Path.cwd()
        self._safe: set[Path] = set()
        """What this process has made, or has kept the original of."""
        self._suspected: list[Path] = []
        self._left_alone = [Path(os.path.realpath(path)) for path in [*_caches(), folder]]

    def protect(self, folder: str | Path) -> None:
        with self._unrecorded():
            self._add("protect", os.path.realpath(folder))

    def suspect(self, folder: str | Path) -> None:
        """It may be an output folder. Writes there are undone, and those elsewhere as if no folder were named."""
        self._suspected.append(Path(os.path.realpath(folder)))

    def holds_files(self, name: Path) -> bool:
        """Whether this is in an output folder in which there is something to lose."""
        path = Path(os.path.realpath(name))
        inside = [
            each for each in self._folders() if path.is_relative_to(each) and not self._start.is_relative_to(each)
        ]
        return any(folder.is_dir() and any(folder.iterdir()) for folder in inside)

    def may_be_output(self, name: Path) -> bool:
        """Whether this was there before the check, and either lies around an output folder or none is named yet."""
        path, folders = Path(os.path.realpath(name)), self._folders()
        is_old = os.path.lexists(path) and path not in self._safe and not self._is_left_alone(path)
        return is_old and (not folders or any(folder.is_relative_to(path) for folder in folders))

    def record(self, patcher: Patcher, unless: Callable[[], bool] = bool) -> None:
        """Until the patcher is undone. No training process may call this."""
        self._recorded = True

        def audit(event: str, args: tuple[Any, ...]) -> None:
            if not (getattr(self._own, "busy", False) or unless()):
                with self._unrecorded():
                    self._before(event, args)

        def write(place: int, keyword: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            audit("open", (args[place] if place < len(args) else kwargs.get(keyword), "w", _WRITING | os.O_TRUNC))
            return original(*args, **kwargs)

        def patch(name: str, place: int, keyword: str, module: Any) -> None:
            owner, _, function = name.rpartition(".")
            if patcher.is_on and hasattr(target := getattr(module, owner) if owner else module, function):
                patcher.wrap(target, function, partial(write, place, keyword))

        listen(patcher, _EVENTS, audit)
        for module, name, place, keyword in _NATIVE_WRITERS:
            after_import(module, partial(patch, name, place, keyword))

    def undo(self) -> None:
        """Where no output folder was ever named, whatever was replaced or removed anywhere is put back."""
        folders = self._folders()
        with self._unrecorded():
            for entry in reversed(self._entries()):
                paths = [Path(entry.path), *([Path(entry.other)] if entry.action == "moved" else [])]
                touches = any(_overlap(path, folder) for path in paths for folder in (*folders, *self._suspected))
                if touches or (not folders and entry.action != "new"):
                    if entry.action == "written" and self._recorded:
                        _disconnect(Path(entry.path))
                    _reverse(entry)
                    folders += paths if folders and entry.action == "moved" else []  # What it replaced comes back too.
                elif entry.action in ("written", "removed"):
                    _delete(Path(entry.other))

    def _before(self, event: str, args: tuple[Any, ...]) -> None:
        if not isinstance(args[0], str | bytes | os.PathLike) or (event == "open" and not args[2] & _WRITING):
            return
        if event in (*_REMOVALS, "os.mkdir", "os.chmod") and args[-1] not in (-1, None):
            return  # Relative to a descriptor, as inside `shutil.rmtree`.
        path, target = _absolute(args[0]), _absolute(args[1 if event == "os.rename" else 0])
        if self._is_left_alone(path) and self._is_left_alone(target):
            return
        if event == "os.rename":
            self._before_move(path, target)
        elif event in _REMOVALS:
            self._before_removal(event, path)
        elif not os.path.lexists(path):
            self._add("new", path)
            self._safe.add(path)
        elif event != "os.mkdir" and path.is_file() and path not in self._safe:
            self._before_change(path, empties=event == "open" and bool(args[2] & os.O_TRUNC))

    def _before_change(self, path: Path, *, empties: bool) -> None:
        folders = self._folders()
        may_be_output = any(map(path.is_relative_to, folders)) if folders else empties
        if may_be_output or path.stat().st_size <= _ALWAYS_KEPT_BYTES:
            self._add("written", path, shutil.copy2(path, self._place_for(path)))
            self._safe.add(path)

    def _is_left_alone(self, path: Path) -> bool:
        return "__pycache__" in path.parts or any(map(path.is_relative_to, self._left_alone))

    def _before_move(self, source: Path, target: Path) -> None:
        if target.is_file() and target not in self._safe:  # It must stay where it is, as the move may fail.
            self._add("removed", target, shutil.copy2(target, self._place_for(target), follow_symlinks=False))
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
        place = self._place_for(path)
        try:
            kept = path.rename(place)
        except OSError:  # Another mount of the same device. A mount point cannot be moved at all, and so stays whole.
            kept = path.rename(path.with_name(place.name))
        self._add("removed", path, kept)
        path.mkdir() if is_folder else path.touch()

    def _place_for(self, path: Path) -> Path:
        """Where an original is kept. A move within one file system copies nothing."""
        folder = self.folder if self.folder.stat().st_dev == path.parent.stat().st_dev else path.parent
        return folder / f"{_KEPT}{uuid.uuid4().hex[:8]}-{path.name[:100]}"

    def _folders(self) -> list[Path]:
        return [Path(entry.path) for entry in self._entries() if entry.action == "protect"]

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


def _caches() -> list[Path]:
    """Where the hub and `datasets` keep their downloads."""
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface")
    chosen = filter(None, map(os.environ.get, ("HF_HUB_CACHE", "HF_DATASETS_CACHE")))
    return [*(Path(home, name) for name in ("hub", "datasets", "modules", "xet")), *map(Path, chosen)]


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
        shutil.move(other, path)
    elif not os.path.lexists(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(other, path)


def _disconnect(path: Path) -> None:
    """A file that the script has left open would be flushed into the original, once that is back."""
    with suppress(OSError), Path(os.devnull).open("r+") as nowhere:
        for number in [int(each.name) for each in Path("/dev/fd").iterdir()]:
            with suppress(OSError):
                if number > 2 and os.path.samestat(os.fstat(number), path.stat()):
                    os.dup2(nowhere.fileno(), number)


def _overlap(first: Path, second: Path) -> bool:
    return first.is_relative_to(second) or second.is_relative_to(first)


def _delete(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)


def _absolute(name: Any) -> Path:
    """With its folder's links resolved, but not its own."""
    path = Path(os.fsdecode(name))
    return Path(os.path.realpath(path)) if path.name in ("", "..") else Path(os.path.realpath(path.parent), path.name)
