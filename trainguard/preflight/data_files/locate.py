"""Which files on this machine a `load_dataset` call reads."""

from contextlib import suppress
from pathlib import Path
from typing import Any

Files = dict[str, list[Path]]

# Under any other name, `data_files` are paths within a repository on the hub.
_FILE_LOADERS = (None, "", "csv", "json", "text", "parquet", "arrow")


def local_files(dataset_name: str | None, data_files: Any) -> Files:
    """Files by split, resolved by `datasets` itself. Hub data, URLs and patterns that match nothing give none."""
    from datasets.data_files import get_data_patterns, resolve_pattern, sanitize_patterns

    is_folder = bool(dataset_name) and Path(str(dataset_name)).is_dir()
    if not is_folder and (not data_files or dataset_name not in _FILE_LOADERS):
        return {}
    base = Path(str(dataset_name)).resolve() if is_folder else Path.cwd()
    if not data_files and _has_card_with_files(base):
        return {}
    try:
        patterns = sanitize_patterns(data_files) if data_files else get_data_patterns(str(base))
    except (OSError, ValueError, TypeError, KeyError):
        return {}  # The loader says what is wrong with them.
    files: Files = {}
    for split, names in patterns.items():
        for name in (str(name) for name in names if "://" not in str(name)):
            with suppress(OSError, ValueError):
                paths = [Path(found) for found in resolve_pattern(name, str(base))]
                files.setdefault(str(split), []).extend(map(_as_typed, paths))
    return files


def _has_card_with_files(folder: Path) -> bool:
    """A dataset card can assign files to splits in any way, so their names then say nothing."""
    card = folder / "README.md"
    if not card.is_file():
        return False
    with card.open("rb") as file:
        head = file.read(1 << 20)
    return head.startswith(b"---") and b"data_files" in head


def _as_typed(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
