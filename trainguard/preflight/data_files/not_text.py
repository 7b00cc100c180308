"""Files whose bytes are not the UTF-8 text that the loaders expect."""

import io
import json
import shlex
from pathlib import Path

from trainguard.facts.data import FileProblem
from trainguard.preflight.data_files.lines import head, open_bytes

_EXPORT = "export the rows as CSV or JSON Lines in UTF-8"
_OTHER_FILES = {
    b"PK\x03\x04": ("a workbook or a zip archive", _EXPORT),
    b"\xd0\xcf\x11\xe0": ("an Excel or Word document", _EXPORT),
    b"{\\rtf": ("rich text", "save it as plain text in UTF-8"),
    b"PAR1\x15": ("Parquet", "rename it to end in .parquet"),
    b"version https://git-lfs": ("a Git LFS pointer", "fetch the data: git lfs pull"),
}


def other_file(path: Path) -> FileProblem | None:
    """A file that is something else than its name says, as its first bytes show."""
    start = head(path)
    for magic, (name, fix) in _OTHER_FILES.items():
        if start.startswith(magic):
            return FileProblem(f"{path}:1", f"the file is {name}, not what its name says", fix)
    name = json.detect_encoding(start).upper().replace("-LE", "LE").replace("-BE", "BE")
    if name.startswith("UTF-8"):
        return None
    return FileProblem(f"{path}:1", f"the file is {name}, and the loader reads UTF-8", _convert(path, name))


def not_utf8(path: Path) -> FileProblem | None:
    has_utf8 = False
    # Latin-1 keeps every byte, and a text file knows every kind of line end.
    with io.TextIOWrapper(open_bytes(path), encoding="latin-1", newline="") as file:
        for number, text in enumerate(file, 1):
            line = text.encode("latin-1")
            try:
                has_utf8 |= not line.decode().isascii()
            except UnicodeDecodeError as error:
                return _bad_bytes(path, number, error, has_utf8=has_utf8 or not line[: error.start].isascii())
    return None


def _bad_bytes(path: Path, number: int, error: UnicodeDecodeError, *, has_utf8: bool) -> FileProblem:
    where, cause = f"{path}:{number}", f"the file is not UTF-8 at line {number}"
    near = error.object[max(0, error.start - 20) : error.start + 20].strip()
    if has_utf8 and error.reason == "unexpected end of data":
        return FileProblem(where, f"line {number}, the last, is cut off", "copy the file again, or delete that line")
    if has_utf8:
        return FileProblem(
            where, f"{cause}, though it is before: {near!r}", "retype or delete the text in another encoding"
        )
    # In Western text, letters beyond ASCII are the few. In Cyrillic or East Asian text they are most.
    if sum(byte > 0x7F for byte in near) * 4 <= len(near):
        reading = near.decode("cp1252", "replace")
        return FileProblem(where, f"{cause}, and probably Windows-1252: {reading!r}", _convert(path, "WINDOWS-1252"))
    return FileProblem(where, f"{cause}: {near!r}", _convert(path, "ITS_ENCODING"))


def _convert(path: Path, encoding: str) -> str:
    source, target = shlex.quote(str(path)), shlex.quote(str(path.with_name(f"utf8-{path.name}")))
    return f"save it as UTF-8, or use the file that this writes: iconv -f {encoding} -t UTF-8 {source} > {target}"
