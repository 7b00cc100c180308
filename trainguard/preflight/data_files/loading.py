"""Wraps the run's own call of its loader, and explains a failure."""

import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from trainguard.compat.datasets_ import means_no_rows
from trainguard.facts.data import FileProblem, Unreadable
from trainguard.preflight.data_files import csv_file, json_file, not_text
from trainguard.preflight.data_files.lines import format_of, refuse_long_lines
from trainguard.preflight.data_files.locate import Files
from trainguard.preflight.errors import BadInput, EmptyData, Reported, cause
from trainguard.preflight.intake import Intake

READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)


@contextmanager
def diagnosing(intake: Intake | None, files: Files) -> Iterator[None]:
    """Refuses oversized lines, and reports why the loader raised. Without an `intake` it does nothing."""
    if intake is None:
        yield
        return
    for path in (path for paths in files.values() for path in paths if format_of(path)):
        with suppress(*READ_ERRORS):  # The loader meets them next.
            refuse_long_lines(path)
    try:
        yield
    except (Reported, EmptyData):
        raise
    except Exception as error:
        flaws = [(split, flaw) for split, paths in files.items() for flaw in map(_explain, paths) if flaw]
        flaws = flaws or _mismatch(files)
        if not flaws and (isinstance(error, BadInput) or not any(files.values())):
            raise
        flaws = flaws or [_unexplained(files, error)]
        for split, flaw in flaws:
            intake.feed(Unreadable(flaw), split_name(split))
        stop(intake, flaws[0][1], "data-file-unreadable")


def stop(intake: Intake, flaw: FileProblem, rule: str) -> NoReturn:
    """Where the rule is switched off or softened, the cause is still said: the job stays unchecked."""
    raise (Reported if intake.has_found(rule) else BadInput)("data", flaw.cause, flaw.location)


def split_name(split: str) -> str:
    return "train" if split.startswith("train") else "eval"


def _explain(path: Path) -> FileProblem | None:
    form = format_of(path)
    if form is None:
        return None
    try:
        flaw = not_text.other_file(path) or not_text.not_utf8(path)
        if flaw or form == "text":
            return flaw
        return csv_file.why_unreadable(path) if form == "csv" else json_file.why_unreadable(path)
    except READ_ERRORS as error:
        return FileProblem(str(path), cause(error), "check that the file is whole, and that you may read it")


def _mismatch(files: Files) -> list[tuple[str, FileProblem]]:
    """Files that are sound one by one, and do not make one table."""
    splits = {path: split for split, paths in files.items() for path in paths}
    flaw = json_file.drift([path for path in splits if format_of(path) == "json"])
    flaw = flaw or csv_file.drift([path for path in splits if format_of(path) == "csv"])
    if flaw is None:
        return []
    return [(next(split for path, split in splits.items() if str(flaw.location).startswith(f"{path}:")), flaw)]


def _unexplained(files: Files, error: Exception) -> tuple[str, FileProblem]:
    split, paths = next((split, paths) for split, paths in files.items() if paths)
    if means_no_rows(error):
        raise EmptyData("the data set is empty: it has no rows", str(paths[0]), split=split, fix="name data with rows")
    if type(error) in (FileNotFoundError, ValueError, TypeError, ImportError, MemoryError):
        raise error  # About the call or this machine, such as an unknown split. The parsers raise their own types.
    is_only = sum(map(len, files.values())) == 1
    fix = "check that each file is whole, and that all rows have the same columns and types"
    return split, FileProblem(str(paths[0] if is_only else paths[0].parent), cause(error), fix)
