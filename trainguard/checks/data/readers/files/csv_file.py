"""Finds problems in a CSV file.

The loader reads line 1 as the header, splits at commas, and reads some words as missing values.
"""

import csv
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from trainguard.checks.data.facts import FileProblem
from trainguard.checks.data.readers.files.lines import MAX_LINE_BYTES, LineCounter, open_text, problem_at, suffix
from trainguard.engine.bad_input import shortened

# What `pandas.read_csv` documents as missing, quoted or not.
_MISSING = frozenset(
    {"#N/A", "#N/A N/A", "#NA", "-1.#IND", "-1.#QNAN", "-NaN", "-nan", "1.#IND", "1.#QNAN", "<NA>", "N/A", "NA"}
    | {"NULL", "NaN", "None", "n/a", "nan", "null"}
)
_SEPARATORS = {";": "';'", "\t": "a tab", "|": "'|'", ",": "','"}
_HEAD_ROWS = 20
# The loader infers the column types from this many rows of the first file.
_SCHEMA_ROWS = 10_000
_QUOTING_FIX = 'put each value that contains a comma or a quote in double quotes, and double the quotes within it ("")'
_USUAL_NAMES = frozenset({"text", "messages", "prompt", "completion", "chosen", "rejected", "label", "sentence"})

Record = tuple[int, list[str]]
Fault = tuple[str, str, str, str, bool]
"""The arguments of `LineCounter.problem` after the path."""


class _BadQuote(Exception):
    """Its argument is the `FileProblem`."""


def why_unreadable(path: Path) -> FileProblem | None:
    return header_problem(path, ()) or next((problem for problem in row_problems(path, ()) if problem.fatal), None)


def schema_mismatch(paths: list[Path]) -> FileProblem | None:
    """Valid rows that do not share one schema: a different header, or text in a column that began with numbers."""
    first: list[str] = []
    numeric: set[str] = set()
    for path in paths:
        records = _records(path, _separator(path))
        top, header = next(records, (1, list[str]()))
        if not first:
            first, numeric = header, set(header)
            for _, fields in islice(records, _SCHEMA_ROWS):
                numeric.difference_update(name for name, value in zip(header, fields, strict=False) if _is_word(value))
        elif header and (differing := sorted(set(header) ^ set(first))):
            cause = f"the header differs from that of {paths[0]} in {shortened(', '.join(map(repr, differing)))}"
            return problem_at(path, top, cause, "give every file the same columns")
        for line, fields in records:
            for name, value in zip(header, fields, strict=False):
                if name in numeric and _is_word(value):
                    cause = f"line {line} has text in {name!r}, where the first rows have numbers or nothing"
                    return problem_at(
                        path, line, cause, "correct the value, or move this row to the top of the first file"
                    )
    return None


def _is_word(value: str) -> bool:
    try:
        float(value)
    except ValueError:
        return bool(value) and value not in _MISSING
    return False


def header_problem(path: Path, names: Collection[str]) -> FileProblem | None:
    """Why the first line is not the header, or is not split. `names` are the columns that the run looks for."""
    expected = _separator(path)
    rows = list(islice(_records(path, expected), _HEAD_ROWS))
    if not rows:
        return None
    line, header = rows[0]
    if declared := re.fullmatch(r"sep=(.?)", header[0], re.IGNORECASE):
        fix = f"delete line {line}" + ("" if declared[1] in ("", ",") else ", and save the file with commas")
        return problem_at(path, line, f"line {line} is a 'sep=' hint for Excel, which is read as the header", fix)
    known = {name.lower() for name in names} | _USUAL_NAMES
    if _has(header, known):
        return None
    for separator in sorted(_SEPARATORS, key=lambda mark: mark != expected):
        split = list(islice(_records(path, separator), _HEAD_ROWS))
        if not split:
            continue
        is_expected = separator == expected
        width = len(split[0][1])
        has_equal_widths = len(header) == 1 and width > 1 and all(len(fields) == width for _, fields in split)
        if not is_expected and (_has(split[0][1], known) or has_equal_widths):
            cause = f"the separator is {_SEPARATORS[separator]}, so {shortened(header[0])!r} is read as one column"
            convert = f"pandas.read_csv({str(path)!r}, sep={separator!r}, dtype=str, keep_default_na=False)"
            option = "" if expected == "," else ", sep='\\t'"
            fix = f"save it with {_SEPARATORS[expected]} between fields: {convert}.to_csv(NEW, index=False{option})"
            return problem_at(path, line, cause, fix)
        real = next((number for number, fields in split[1:] if _has(fields, known) and _are_names(fields)), None)
        real = real or (_header_below(split) if is_expected else None)
        if real and sum(bool(field.strip()) for field in header) < max(2, max(len(fields) for _, fields in split)):
            cause = f"line {line} is a title, and is read as the header; the header is line {real}"
            fix = f"delete what is above line {real}" + ("" if is_expected else ", and save the file with commas")
            return problem_at(path, line, cause, fix)
    if names and not _are_names(header) and not any(name in header for name in names):
        cause = f"the file has no header: line {line} is data, and is read as the column names"
        return problem_at(path, line, cause, f"add a first line that names the columns, such as {next(iter(names))!r}")
    return None


def row_problems(
    path: Path, needed: Collection[str], limit: int | None = None, *, strict: bool = True
) -> Iterator[FileProblem]:
    """One pass over the rows. Only gaps in the `needed` columns matter."""
    records = islice(_records(path, _separator(path), strict=strict), limit)
    found: dict[Fault, LineCounter] = defaultdict(LineCounter)
    try:
        top, header = next(records, (1, list[str]()))
        width, used = len(header), [(header.index(name), name) for name in needed if name in header]
        for name in (name for _, name in used if header.count(name) > 1):
            cause = f"two columns are named {name!r}, and only the first is used"
            yield problem_at(path, top, cause, "give each column a unique name", fatal=False)
        for line, fields in records:
            if len(fields) > width:
                fix = _QUOTING_FIX if any(fields[width:]) else "delete the separator at the end of the row"
                yield problem_at(path, line, f"line {line} has {len(fields)} fields, and the header has {width}", fix)
                break
            if fault := _fault(fields, header, used):
                found[fault].add(line)
    except _BadQuote as quote:
        yield (problem := quote.args[0])
        if not problem.fatal:  # The loader reads on, so the rows below are still to be checked.
            yield from row_problems(path, needed, limit, strict=False)
            return
    yield from (lines.problem(path, *fault) for fault, lines in found.items())


def _fault(fields: list[str], header: list[str], used: list[tuple[int, str]]) -> Fault | None:
    """The first thing that is wrong with a row. `used` has the indices and names of the needed columns."""
    for index, name in used:
        value = fields[index] if index < len(fields) else ""
        if value in _MISSING:
            what = f"{value!r} in {name!r}, which is read as a missing value even in quotes"
            return "has", "have", what, "change or delete that value, or save the data as JSON Lines", True
        if not value and any(fields):
            return "has", "have", f"no {name!r}, which becomes None", "fill in the value, or delete the row", True
        if not value:
            return "is empty, and becomes a row", "are empty, and become rows", "of None", "delete the empty rows", True
        if "\0" in value and "\0" in value.rstrip("\0"):
            what = f"a NUL character in {name!r}, and the text after it is dropped"
            return "has", "have", what, "delete the NUL characters", True
    if len(fields) < len(header):
        what = f"fewer fields than the header's {len(header)}, as if cut off or broken in two"
        return "has", "have", what, "complete the row, and put values with line breaks in double quotes", False
    if fields == header:
        return "repeats", "repeat", "the header, which becomes a row", "keep only the first header", False
    return None


def _quote_problem(path: Path, line: int, last: int, *, is_open: bool) -> FileProblem:
    if is_open and last == line:
        cause = f"line {line}, the last, is cut off inside quotes"
        return problem_at(path, line, cause, "complete or delete that line")
    if is_open:
        return problem_at(path, line, f"line {line} opens a quote that is never closed", _QUOTING_FIX)
    if last > line:
        return problem_at(path, line, f"a stray quote joins lines {line} to {last} into one row", _QUOTING_FIX)
    return problem_at(
        path, line, f"line {line} has a quote that is not doubled, so the quote is dropped", _QUOTING_FIX, fatal=False
    )


def _records(path: Path, separator: str, *, strict: bool = False) -> Iterator[Record]:
    """Each record with the line that it starts on. Blank lines are skipped, as the loader skips them."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    with open_text(path) as file:
        reader = csv.reader(file, delimiter=separator, strict=strict)
        line = 1
        try:
            for fields in reader:
                if len(fields) > 1 or (fields and not fields[0].isspace()):
                    yield line, fields
                line = reader.line_num + 1
        except csv.Error as error:
            if strict:
                is_open = "expected after" not in str(error)
                raise _BadQuote(_quote_problem(path, line, reader.line_num, is_open=is_open)) from error


def _separator(path: Path) -> str:
    return "\t" if suffix(path) == ".tsv" else ","


def _has(fields: list[str], names: Collection[str]) -> bool:
    return any(field.strip().lower() in names for field in fields)


def _are_names(fields: list[str]) -> bool:
    return not any(map(_is_sentence, fields))


def _is_sentence(field: str) -> bool:
    """False for `Sr. No.` and for a survey question, which are both column names."""
    words = len(field.split())
    return field.endswith("。") or (words > 2 and field.endswith((".", "!"))) or (words > 8 and "?" not in field)


def _header_below(rows: list[Record]) -> int | None:
    """If the first line is a single cell with a space in it, the line of the first full row of names below it."""
    title, *rest = rows[0][1]
    if any(rest) or " " not in title.strip():
        return None
    full = next(((line, fields) for line, fields in rows[1:] if len(fields) > 1 and all(fields)), None)
    return full[0] if full and all(field.isidentifier() for field in full[1]) else None
