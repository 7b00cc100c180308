"""Reads a data file line by line, in bounded memory, and finds where it is not valid UTF-8 text."""

import bz2
import gzip
import io
import lzma
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from trainguard.checks.data.facts import FileProblem
from trainguard.engine.bad_input import BadInput

MIB = 1 << 20
# Some 15 million tokens: a hundred long books. The loaders hold a line in memory several times over.
MAX_LINE_BYTES = 64 * MIB
# `json.dump` writes a whole dataset as one line, which is an ordinary file.
MAX_ARRAY_BYTES = 512 * MIB

_FORMATS = {".csv": "csv", ".tsv": "csv", ".json": "json", ".jsonl": "json", ".ndjson": "json", ".txt": "text"}
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_BLOCK = 1 << 16
_EXPORT = "export the rows as CSV or JSON Lines in UTF-8"
_SAVE_AS_UTF8 = "save the file as UTF-8, not as UTF-16 or in a code page such as Windows-1252"
_MAGIC_BYTES = {
    b"PK\x03\x04": ("a workbook or a zip archive", _EXPORT),
    b"\xd0\xcf\x11\xe0": ("an Excel or Word document", _EXPORT),
    b"{\\rtf": ("rich text", "save the file as plain text in UTF-8"),
    b"PAR1\x15": ("Parquet", "rename the file to end in .parquet"),
    b"version https://git-lfs": ("a Git LFS pointer", "download the data with `git lfs pull`"),
}


def suffix(path: Path) -> str:
    """The file extension, without that of any compression."""
    return (path.with_suffix("") if path.suffix.lower() in _OPENERS else path).suffix.lower()


def format_of(path: Path) -> str | None:
    return _FORMATS.get(suffix(path))


def open_bytes(path: Path) -> BinaryIO:
    return _OPENERS.get(path.suffix.lower(), open)(path, "rb")


def open_text(path: Path) -> TextIO:
    return io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig", errors="replace", newline="")


def head(path: Path) -> bytes:
    with open_bytes(path) as file:
        return file.read(_BLOCK)


def problem_at(path: Path, line: int, cause: str, fix: str, fatal: bool = True) -> FileProblem:
    return FileProblem(f"{path}:{line}", cause, fix, fatal)


def wrong_format(path: Path) -> FileProblem | None:
    """A file whose first bytes show another format than its extension."""
    start = head(path)
    for magic, (name, fix) in _MAGIC_BYTES.items():
        if start.startswith(magic):
            return problem_at(path, 1, f"the file is {name}, which does not match its extension", fix)
    if b"\0" in start[:2]:
        return problem_at(path, 1, f"the file starts with {start[:8]!r}, which is not UTF-8 text", _SAVE_AS_UTF8)
    return None


def not_utf8(path: Path) -> FileProblem | None:
    """The first line that the loader cannot decode."""
    # Latin-1 keeps every byte, and a text file splits at every kind of line end.
    with io.TextIOWrapper(open_bytes(path), encoding="latin-1", newline="") as file:
        for number, text in enumerate(file, 1):
            try:
                text.encode("latin-1").decode("utf-8")
            except UnicodeDecodeError as error:
                near = error.object[max(0, error.start - 20) : error.start + 20].strip()
                is_cut = error.reason == "unexpected end of data"
                fix = "copy the file again if it is cut off, or else save it as UTF-8" if is_cut else _SAVE_AS_UTF8
                return problem_at(path, number, f"the file is not UTF-8 at line {number}: {near!r}", fix)
    return None


def refuse_long_lines(path: Path) -> None:
    is_array = format_of(path) == "json" and head(path).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"[")
    limit = MAX_ARRAY_BYTES if is_array else MAX_LINE_BYTES
    if path.suffix.lower() not in _OPENERS and path.stat().st_size <= limit:
        return
    start = position = 0
    with open_bytes(path) as file:
        while position - start <= limit:
            if not (block := file.read(_BLOCK)):
                return
            if (last := block.rfind(b"\n")) >= 0 or (last := block.rfind(b"\r")) >= 0:
                start = position + last + 1
            position += len(block)
    message = f"the line is longer than the limit of {limit / MIB:g} MiB: save the data with one row on each line"
    raise BadInput("data", message, f"{path}:{_line_at(path, start)}")


def _line_at(path: Path, offset: int) -> int:
    with open_bytes(path) as file:
        return 1 + sum(file.read(min(MIB, offset - done)).count(b"\n") for done in range(0, offset, MIB))


class LineCounter:
    """Counts lines, and remembers the first few."""

    def __init__(self) -> None:
        self.first: list[int] = []
        self.count = 0

    def add(self, line: int) -> None:
        self.count += 1
        if len(self.first) < 5:
            self.first.append(line)

    def problem(self, path: Path, singular: str, plural: str, what: str, fix: str, fatal: bool = True) -> FileProblem:
        """`singular` and `plural` are the two forms of the verb that comes before `what`."""
        more = [f"{self.count - len(self.first):,} more"] if self.count > len(self.first) else []
        *others, last = [*map(str, self.first), *more]
        subject = f"lines {', '.join(others)} and {last} {plural}" if others else f"line {last} {singular}"
        return problem_at(path, self.first[0], f"{subject} {what}", fix, fatal)
