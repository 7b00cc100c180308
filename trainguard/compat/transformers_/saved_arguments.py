"""Reads a Trainer's training_args.bin (transformers 4.57 to 5.27) without torch. Nothing is unpickled."""

import pickletools
import zipfile
from pathlib import Path

_MAX_ARGUMENTS_BYTES = 1 << 22
"""Pickled arguments take a few kilobytes; megabytes are something else."""


def saved_output_dir(folder: Path) -> str | None:
    fields = pickled_fields(folder / "training_args.bin")
    return next((value for key, value in fields if key == "output_dir" and isinstance(value, str)), None)


def pickled_fields(path: Path) -> list[tuple[str, int | float | str]]:
    """The numeric and string attributes of a pickled object, read without unpickling, which would run its code."""
    fields = []
    try:
        with zipfile.ZipFile(path) as archive:
            entry = next(entry for entry in archive.infolist() if entry.filename.endswith("data.pkl"))
            if entry.file_size > _MAX_ARGUMENTS_BYTES:
                return []
            key = None
            for opcode, value, _ in pickletools.genops(archive.read(entry)):
                if "PUT" not in opcode.name and opcode.name != "MEMOIZE":
                    is_plain = opcode.name.startswith(("BININT", "BINFLOAT")) or "UNICODE" in opcode.name
                    if isinstance(key, str) and isinstance(value, int | float | str) and is_plain:
                        fields.append((key, value))
                    key = value
    except (OSError, ValueError, StopIteration, zipfile.BadZipFile):
        return []
    return fields
