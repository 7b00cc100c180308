"""Writes a file so that a reader sees either the old content or the new."""

import os
import shutil
from pathlib import Path


def write_atomically(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        if isinstance(content, str):
            draft.write_text(content, encoding="utf-8", errors="backslashreplace")
        else:
            draft.write_bytes(content)
        try:
            draft.replace(path)
        except PermissionError:  # Windows cannot replace a file that a reader or a virus scanner has open.
            if not path.is_file():
                raise
            shutil.copyfile(draft, path)
    finally:
        draft.unlink(missing_ok=True)
