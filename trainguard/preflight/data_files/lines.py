"""Reads a data file line by line, in bounded memory."""

import bz2
import gzip
import io
import lzma
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from trainguard.preflight.errors import BadInput

MIB = 1 << 20
# Some 15 million tokens: a hundred long books. The loaders hold a line in memory several times over.
MAX_LINE_BYTES = 64 * MIB
# `json.dump` writes a whole dataset as one line, which is an ordinary file.
MAX_ARRAY_BYTES = 512 * MIB

_FORMATS = {".csv": "csv", ".tsv": "csv", ".json": "json", ".jsonl": "json", ".ndjson": "json", ".txt": "text"}
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_BLOCK = 1 << 16


def suffix(path: Path) -> str:
    """The ending that says what is in the file, under any compression."""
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


def refuse_long_lines(path: Path) -> None:
    is_array = format_of(path) == "json" and head(path).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"[")
    limit = MAX_ARRAY_BYTES if is_array else MAX_LINE_BYTES
    start = (_long_line_in_stream if path.suffix.lower() in _OPENERS else _long_line)(path, limit)
    if start is not None:
        message = f"the line is longer than the limit of {limit / MIB:g} MiB: save the data with one row on each line"
        raise BadInput("data", message, f"{path}:{_line_at(path, start)}")


def _long_line(path: Path, limit: int) -> int | None:
    """Where the first line over the limit starts. It seeks ahead by the limit, so a healthy file is hardly read."""
    start, size = 0, path.stat().st_size
    with path.open("rb") as file:
        while size - start > limit:
            for end in range(start + limit + 1, start, -_BLOCK):
                begin = file.seek(max(start, end - _BLOCK))
                if (last := _last_break(file.read(end - begin))) >= 0:
                    start = begin + last + 1
                    break
            else:
                return start
    return None


def _long_line_in_stream(path: Path, limit: int) -> int | None:
    start = position = 0
    with open_bytes(path) as file:
        while block := file.read(_BLOCK):
            if (last := _last_break(block)) >= 0:
                start = position + last + 1
            position += len(block)
            if position - start > limit:
                return start
    return None


def _last_break(block: bytes) -> int:
    return max(block.rfind(b"\n"), block.rfind(b"\r"))


def _line_at(path: Path, offset: int) -> int:
    with open_bytes(path) as file:
        return 1 + sum(file.read(min(MIB, offset - done)).count(b"\n") for done in range(0, offset, MIB))


class Tally:
    """Counts lines, and remembers the first few."""

    def __init__(self) -> None:
        self.first: list[int] = []
        self.count = 0

    def add(self, line: int) -> None:
        self.count += 1
        if len(self.first) < 5:
            self.first.append(line)

    def says(self, of_one: str, of_many: str) -> str:
        if self.count == 1:
            return f"line {self.first[0]} {of_one}"
        more = [f"{self.count - len(self.first):,} more"] if self.count > len(self.first) else []
        *others, last = [*map(str, self.first), *more]
        return f"lines {', '.join(others)} and {last} {of_many}"
