"""Compares a loaded dataset with what the run needs, and searches its files for the cause of a difference."""

import codecs
import json
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from trainguard.checks.data.facts import AbsentColumns, FileProblem, Misread, SplitFiles, Unreadable
from trainguard.checks.data.readers.files import csv_file, json_file
from trainguard.checks.data.readers.files.lines import format_of, head, wrong_format
from trainguard.checks.data.readers.files.loading import Files, diagnosing, split_name, stop
from trainguard.engine.reporter import Reporter

# A stream has no Arrow table, so only this many of its rows are examined.
STREAM_ROWS = 1000
_SAMPLE_ROWS = 20

Row = dict[str, Any]


def inspect_loaded(
    reporter: Reporter | None,
    dataset: Any,
    files: Files,
    split: str,
    wanted: Sequence[tuple[str, ...]],
    *,
    or_first: bool = False,
    nullable: Collection[str] = (),
    setting: str | None = None,
) -> None:
    """Checks one loaded split.

    With `or_first`, the run uses the first column if the wanted one is absent. `nullable` names wanted columns
    that must be there, but whose values are not checked. `setting` is the config key that selects other columns.
    """
    if reporter is None:
        return
    paths = files.get(split, [])
    limit = None if hasattr(dataset, "__len__") else STREAM_ROWS
    with diagnosing(reporter, {split: paths} if limit else {}):
        # Through Arrow, so that no image or sound is decoded.
        rows = list(islice(dataset, limit)) if limit else dataset.with_format("arrow")[:_SAMPLE_ROWS].to_pylist()
    if not rows:
        return
    label = split_name(split)
    reporter.emit(SplitFiles(split, tuple(map(str, paths))), label)
    columns = list(dataset.column_names or rows[0])
    needed = next((names for names in wanted if set(names) <= set(columns)), None if wanted else ())
    if needed is None and or_first and _first_is_the_text(columns, rows, wanted):
        needed = (columns[0],)
    names = [name for names in wanted for name in names]
    is_as_named = bool(needed) and needed in wanted

    problems = [problem for path in paths if (problem := _shape_problem(path, names, check_header=not is_as_named))]
    if not any(problem.fatal for problem in problems):
        if needed is None:
            problems += _wrapped(rows, names, paths)
        else:
            problems += _value_problems(dataset, rows, [name for name in needed if name not in nullable], paths, limit)
    reporter.checked(Unreadable, Misread, AbsentColumns)
    for problem in problems:
        reporter.emit(Misread(problem), label)
    fatal = next((problem for problem in problems if problem.fatal), None)
    if fatal and (reporter.has_error("data-file-misread") or (needed is None and not or_first)):
        stop(reporter, fatal, "data-file-misread")
    if needed is None:
        fallback = columns[0] if or_first and columns else None
        reporter.emit(
            AbsentColumns(tuple(columns), tuple(map(tuple, wanted)), _first_line(paths), fallback, setting), label
        )
        if reporter.has_error("column-missing") or not or_first:
            stop(
                reporter,
                FileProblem(_first_line(paths), f"the {split} split lacks a needed column", ""),
                "column-missing",
            )


def _first_is_the_text(columns: list[str], rows: list[Row], wanted: Sequence[tuple[str, ...]]) -> bool:
    """True unless another column has the wanted name in a different case, or holds more text."""
    names = {name for names in wanted for name in names}
    if any(column.strip().lower() in names for column in columns[1:]):
        return False
    sizes = [sum(len(row[name]) for row in rows if isinstance(row.get(name), str)) for name in columns]
    return any(sizes) and (sizes[0] == max(sizes) or columns[0].strip().lower() in names)


def _shape_problem(path: Path, names: list[str], *, check_header: bool) -> FileProblem | None:
    form = format_of(path)
    is_zip = form and head(path).startswith(b"PK")  # The loader unpacks these.
    if form and not is_zip and (problem := wrong_format(path)):
        return problem
    if form == "text" and head(path).startswith(codecs.BOM_UTF8):
        cause = "the byte-order mark is read as part of the first line's text"
        return FileProblem(f"{path}:1", cause, "save the file as UTF-8 without a byte-order mark", fatal=False)
    return csv_file.header_problem(path, names) if form == "csv" and check_header else None


def _wrapped(rows: list[Row], names: list[str], paths: list[Path]) -> Iterator[FileProblem]:
    """A file that is one object, with the rows under a key."""
    for key, value in rows[0].items() if len(rows) <= len(paths) else ():
        if isinstance(value, list) and value and isinstance(value[0], dict) and set(names) & set(value[0]):
            cause = f"the rows are inside the key {key!r}, so the whole file is read as one row"
            yield FileProblem(_first_line(paths), cause, f"save only the list that is under {key!r}")


def _value_problems(
    dataset: Any, rows: list[Row], needed: list[str], paths: list[Path], limit: int | None
) -> list[FileProblem]:
    nulls = {name: row for name in needed if (row := _first_null(dataset, rows, name, limit)) is not None}
    if limit:
        is_mixed = any(len({json_file.kind(row.get(name)) for row in rows}) > 1 for name in needed)
    else:
        is_mixed = "arrow.json" in (getattr(dataset.data.column(name).type, "extension_name", "") for name in needed)
    texts = [name for name in needed if isinstance(rows[0].get(name), str)]
    problems: list[FileProblem] = []
    for path in paths:
        if format_of(path) == "csv":
            problems += csv_file.row_problems(path, needed, limit)
        elif format_of(path) == "json" and (
            nulls or is_mixed or (not limit and any(json_file.may_hold_other_than_text(path, name) for name in texts))
        ):
            problems += json_file.row_problems(path, needed, limit)
    if any(problem.fatal for problem in problems):
        return problems
    where = str(paths[0]) if len(paths) == 1 else None
    for name, row in nulls.items():
        problems.append(
            FileProblem(where, f"row {row} has None in {name!r}", "fill in the value, or filter such rows out")
        )
    return problems + [problem for name in needed if (problem := _kind_problem(name, rows, paths))]


def _first_null(dataset: Any, rows: list[Row], name: str, limit: int | None) -> int | None:
    if limit:
        return next((index for index, row in enumerate(rows) if row.get(name) is None), None)
    column = dataset.with_format("arrow")[:][name]
    return column.is_null().index(True).as_py() if column.null_count else None


def _kind_problem(name: str, rows: list[Row], paths: list[Path]) -> FileProblem | None:
    values = [row[name] for row in rows if row.get(name) is not None]
    if values and name == "text" and not any(isinstance(value, str) for value in values):
        cause = f"{name!r} holds {json_file.kind(values[0])}, not a string"
        return FileProblem(
            _first_line(paths), cause, 'save the data as JSON Lines with one string in each row: {"text": "..."}'
        )
    if values and name != "text" and all(map(_is_encoded_chat, values)):
        cause = f"{name!r} holds a string, not a list: the messages are JSON-encoded twice, or were saved as text"
        fix = "save JSON Lines, calling json.dumps on the whole row and not on the messages"
        return FileProblem(_first_line(paths), cause, fix)
    return None


def _is_encoded_chat(value: Any) -> bool:
    if not isinstance(value, str) or not value.lstrip().startswith("["):
        return False
    try:
        turns = json.loads(value)
    except (ValueError, RecursionError):
        turns = json_file.literal(value)
    return isinstance(turns, list) and bool(turns) and all(map(_is_turn, turns))


def _is_turn(turn: Any) -> bool:
    return isinstance(turn, dict) and ({"role", "content"} <= set(turn) or {"from", "value"} <= set(turn))


def _first_line(paths: list[Path]) -> str | None:
    return next((f"{path}:1" if format_of(path) else str(path) for path in paths), None)
