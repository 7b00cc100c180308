"""Finds the local files that a `load_dataset` call reads, and searches them for the reason why it failed."""

import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from trainguard.checks.data.facts import FileProblem, Unreadable
from trainguard.checks.data.readers.files import csv_file, json_file
from trainguard.checks.data.readers.files.lines import format_of, not_utf8, refuse_long_lines, wrong_format
from trainguard.compat.datasets_ import means_no_rows
from trainguard.engine.bad_input import BadInput, EmptySplit, Reported, cause
from trainguard.engine.reporter import Reporter

Files = dict[str, list[Path]]

# Under any other name, `data_files` are paths within a repository on the hub.
FILE_LOADERS = (None, "", "csv", "json", "text", "parquet", "arrow")
_READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)


def local_files(dataset_name: str | None, data_files: Any) -> Files:
    """Files by split, resolved by `datasets` itself. Hub data, URLs and patterns that match nothing give none."""
    from datasets.data_files import get_data_patterns, resolve_pattern, sanitize_patterns

    is_folder = bool(dataset_name) and Path(str(dataset_name)).is_dir()
    if not is_folder and (not data_files or dataset_name not in FILE_LOADERS):
        return {}
    here = Path.cwd()
    base = Path(str(dataset_name)).resolve() if is_folder else here
    if not data_files and _has_card_with_files(base):
        return {}
    try:
        patterns = sanitize_patterns(data_files) if data_files else get_data_patterns(str(base))
    except (OSError, ValueError, TypeError, KeyError):
        return {}  # The loader reports what is wrong with them.
    files: Files = {}
    for split, names in patterns.items():
        for name in (str(name) for name in names if "://" not in str(name)):
            with suppress(OSError, ValueError):
                paths = [Path(found) for found in resolve_pattern(name, str(base))]
                as_typed = (path.relative_to(here) if path.is_relative_to(here) else path for path in paths)
                files.setdefault(str(split), []).extend(as_typed)
    return files


def _has_card_with_files(folder: Path) -> bool:
    """A dataset card can assign files to splits in any way, so the file names do not show the split."""
    card = folder / "README.md"
    if not card.is_file():
        return False
    with card.open("rb") as file:
        head = file.read(1 << 20)
    return head.startswith(b"---") and b"data_files" in head


@contextmanager
def diagnosing(reporter: Reporter | None, files: Files) -> Iterator[None]:
    """Refuses oversized lines, and reports why the loader raised. Without a `reporter` it does nothing."""
    if reporter is None:
        yield
        return
    for path in (path for paths in files.values() for path in paths if format_of(path)):
        with suppress(*_READ_ERRORS):  # The loader raises these again.
            refuse_long_lines(path)
    try:
        yield
    except (Reported, EmptySplit):
        raise
    except Exception as error:
        problems = [(split, problem) for split, paths in files.items() for problem in map(_explain, paths) if problem]
        problems = problems or _mismatch(files)
        if not problems and (isinstance(error, BadInput) or not any(files.values())):
            raise
        problems = problems or [_unexplained(files, error)]
        for split, problem in problems:
            reporter.emit(Unreadable(problem), split_name(split))
        stop(reporter, problems[0][1], "data-file-unreadable")


def stop(reporter: Reporter, problem: FileProblem, rule: str) -> NoReturn:
    """If the rule is ignored or downgraded, the cause is still reported, because the job cannot be checked."""
    raise (Reported if reporter.has_error(rule) else BadInput)("data", problem.cause, problem.location)


def split_name(split: str) -> str:
    return "train" if split.startswith("train") else "eval"


def _explain(path: Path) -> FileProblem | None:
    form = format_of(path)
    if form is None:
        return None
    try:
        problem = wrong_format(path) or not_utf8(path)
        if problem or form == "text":
            return problem
        return csv_file.why_unreadable(path) if form == "csv" else json_file.why_unreadable(path)
    except _READ_ERRORS as error:
        return FileProblem(
            str(path), cause(error), "check that the file is complete, and that you have permission to read it"
        )


def _mismatch(files: Files) -> list[tuple[str, FileProblem]]:
    """Files that are each valid, but do not share one schema."""
    splits = {path: split for split, paths in files.items() for path in paths}
    problem = json_file.schema_mismatch([path for path in splits if format_of(path) == "json"])
    problem = problem or csv_file.schema_mismatch([path for path in splits if format_of(path) == "csv"])
    if problem is None:
        return []
    return [(next(split for path, split in splits.items() if str(problem.location).startswith(f"{path}:")), problem)]


def _unexplained(files: Files, error: Exception) -> tuple[str, FileProblem]:
    if means_no_rows(error):  # The loader does not say of which file, so the smallest is named.
        _, split, path = min((path.stat().st_size, split, path) for split, paths in files.items() for path in paths)
        raise EmptySplit(f"{path} has no rows", split_name(split), str(path))
    split, paths = next((split, paths) for split, paths in files.items() if paths)
    if type(error) in (FileNotFoundError, ValueError, TypeError, ImportError, MemoryError):
        raise error  # About the call or this machine, such as an unknown split. The parsers raise their own types.
    is_only = sum(map(len, files.values())) == 1
    fix = "check that each file is complete, and that all rows have the same columns and types"
    return split, FileProblem(str(paths[0] if is_only else paths[0].parent), cause(error), fix)
