"""Files whose bytes are not the UTF-8 text that the loaders expect."""

import io
from pathlib import Path

from trainguard.facts.data import FileProblem
from trainguard.preflight.data_files.lines import head, open_bytes

_EXPORT = "export the rows as CSV or JSON Lines in UTF-8"
_SAVE_AS_UTF8 = "save it as UTF-8, not as UTF-16 or in a code page such as Windows-1252"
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
    if b"\0" in start[:2]:
        return FileProblem(f"{path}:1", f"the file starts with {start[:8]!r}, which is not UTF-8 text", _SAVE_AS_UTF8)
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
                fix = "copy it again if it is cut off, or else save it as UTF-8" if is_cut else _SAVE_AS_UTF8
                return FileProblem(f"{path}:{number}", f"the file is not UTF-8 at line {number}: {near!r}", fix)
    return None
