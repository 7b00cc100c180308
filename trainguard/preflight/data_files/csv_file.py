"""Explains a CSV file. The loader takes line 1 as the header, splits at commas, and reads some words as missing."""

import csv
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from trainguard.facts.data import FileProblem
from trainguard.preflight.data_files.lines import MAX_LINE_BYTES, Tally, open_text, suffix
from trainguard.preflight.errors import shortened

# What `pandas.read_csv` documents as missing, quoted or not.
_MISSING = frozenset(
    {"#N/A", "#N/A N/A", "#NA", "-1.#IND", "-1.#QNAN", "-NaN", "-nan", "1.#IND", "1.#QNAN", "<NA>", "N/A", "NA"}
    | {"NULL", "NaN", "None", "n/a", "nan", "null"}
)
_SEPARATORS = {";": "';'", "\t": "a tab", "|": "'|'", ",": "','"}
_HEAD_ROWS = 20
# The loader fixes the columns' types from this many rows of the first file.
_FIRST_CHUNK = 10_000
_QUOTE = 'put each text that holds a comma or a quote in double quotes, and double the quotes within it ("")'
_USUAL_NAMES = frozenset({"text", "messages", "prompt", "completion", "chosen", "rejected", "label", "sentence"})

Record = tuple[int, list[str]]


class _BadQuote(Exception):
    def __init__(self, line: int, last: int, *, is_open: bool) -> None:
        self.line, self.last, self.is_open = line, last, is_open


def why_unreadable(path: Path) -> FileProblem | None:
    return header_problem(path, ()) or next((problem for problem in row_problems(path, ()) if problem.fatal), None)


def schema_mismatch(paths: list[Path]) -> FileProblem | None:
    """Valid rows that do not fit one table: a header that differs, or a word in a column that began with numbers."""
    first: list[str] | None = None
    numeric: set[str] = set()
    for path in paths:
        records = _records(path, _separator(path))
        top, header = next(records, (1, list[str]()))
        if first is None:
            first, numeric = header, set(header)
            for _, fields in islice(records, _FIRST_CHUNK):
                numeric.difference_update(name for name, value in zip(header, fields, strict=False) if _is_word(value))
        elif odd := sorted(set(header) ^ set(first)):
            cause = f"the header differs from that of {paths[0]} in {shortened(', '.join(map(repr, odd)))}"
            return FileProblem(f"{path}:{top}", cause, "give every file the same columns")
        for line, fields in records:
            for name, value in zip(header, fields, strict=False):
                if name in numeric and _is_word(value):
                    cause = f"line {line} has a text in {name!r}, where the first rows have numbers or nothing"
                    return FileProblem(
                        f"{path}:{line}", cause, "correct the value, or move this row to the first file's top"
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
    rows = list(islice(_records(path, _separator(path)), _HEAD_ROWS))
    if not rows:
        return None
    line, header = rows[0]
    if declared := re.fullmatch(r"sep=(.?)", header[0], re.IGNORECASE):
        fix = f"delete line {line}" + ("" if declared[1] in ("", ",") else ", and save the file with commas")
        return FileProblem(
            f"{path}:{line}", f"line {line} is a 'sep=' hint for Excel, which is taken as the header", fix
        )
    known = {name.lower() for name in names} | _USUAL_NAMES
    if _has(header, known):
        return None
    for separator in sorted(_SEPARATORS, key=lambda mark: mark != _separator(path)):
        split = list(islice(_records(path, separator), _HEAD_ROWS))
        if not split:
            continue
        is_own = separator == _separator(path)
        width = len(split[0][1])
        is_even = len(header) == 1 and width > 1 and all(len(fields) == width for _, fields in split)
        if not is_own and (_has(split[0][1], known) or is_even):
            cause = f"the separator is {_SEPARATORS[separator]}, so {shortened(header[0])!r} is read as one column"
            convert = f"pandas.read_csv({str(path)!r}, sep={separator!r}, dtype=str, keep_default_na=False)"
            own = "" if _separator(path) == "," else ", sep='\\t'"
            fix = (
                f"save it with {_SEPARATORS[_separator(path)]} between fields: {convert}.to_csv(NEW, index=False{own})"
            )
            return FileProblem(f"{path}:{line}", cause, fix)
        real = next((number for number, fields in split[1:] if _has(fields, known) and _are_names(fields)), None)
        real = real or (_header_below(split) if is_own else None)
        if real and sum(bool(field.strip()) for field in header) < max(2, max(len(fields) for _, fields in split)):
            cause = f"line {line} is a title, and is taken as the header; the header is line {real}"
            fix = f"delete what is above line {real}" + ("" if is_own else ", and save the file with commas")
            return FileProblem(f"{path}:{line}", cause, fix)
    if names and not _are_names(header) and not any(name in header for name in names):
        cause = f"the file has no header: line {line} is data, and is taken as the names of the columns"
        return FileProblem(
            f"{path}:{line}", cause, f"add a first line that names the columns, such as {next(iter(names))!r}"
        )
    return None


def row_problems(
    path: Path, needed: Collection[str], limit: int | None = None, *, strict: bool = True
) -> Iterator[FileProblem]:
    """One pass over the rows. Only gaps in the `needed` columns matter."""
    records = islice(_records(path, _separator(path), strict=strict), limit)
    found: dict[tuple[str, str, str, bool], Tally] = defaultdict(Tally)
    try:
        top, header = next(records, (1, list[str]()))
        width, used = len(header), [(header.index(name), name) for name in needed if name in header]
        for name in (name for _, name in used if header.count(name) > 1):
            cause = f"two columns are named {name!r}, and only the first is used"
            yield FileProblem(f"{path}:{top}", cause, "give each column its own name", fatal=False)
        for line, fields in records:
            if len(fields) > width:
                fix = _QUOTE if any(fields[width:]) else "delete the separator at the end of the row"
                yield FileProblem(
                    f"{path}:{line}", f"line {line} has {len(fields)} fields, and the header has {width}", fix
                )
                break
            for index, name in used:
                value = fields[index] if index < len(fields) else ""
                if not value or value in _MISSING:
                    found[_gap(name, value, fields)].add(line)
                    break
                if "\0" in value and "\0" in value.rstrip("\0"):
                    nul = f"a NUL character in {name!r}, and the text after it is dropped"
                    found[f"has {nul}", f"have {nul}", "delete the NUL characters", True].add(line)
                    break
            else:
                if len(fields) < width:
                    fewer = f"fewer fields than the header's {width}, as if cut off or broken in two"
                    fix = "complete the row, and put texts with line breaks in double quotes"
                    found[f"has {fewer}", f"have {fewer}", fix, False].add(line)
                elif fields == header:
                    again = "the header, which becomes a row"
                    found[f"repeats {again}", f"repeat {again}", "keep only the first header", False].add(line)
    except _BadQuote as quote:
        yield (problem := _quote_problem(path, quote))
        if not problem.fatal:  # The loader reads on, so the rows below are still to be checked.
            yield from row_problems(path, needed, limit, strict=False)
            return
    for (of_one, of_many, fix, fatal), lines in found.items():
        yield FileProblem(f"{path}:{lines.first[0]}", lines.says(of_one, of_many), fix, fatal)


def _gap(name: str, value: str, fields: list[str]) -> tuple[str, str, str, bool]:
    if value:
        what = f"{value!r} in {name!r}, which is read as a missing value even in quotes"
        return f"has {what}", f"have {what}", "reword or delete it, or save the data as JSON Lines", True
    if any(fields):
        what = f"no {name!r}, which becomes None"
        return f"has {what}", f"have {what}", "fill it in, or delete the row", True
    return "is empty, and becomes a row of None", "are empty, and become rows of None", "delete the empty rows", True


def _quote_problem(path: Path, quote: _BadQuote) -> FileProblem:
    where = f"{path}:{quote.line}"
    if quote.is_open and quote.last == quote.line:
        return FileProblem(
            where, f"line {quote.line}, the last, is cut off inside quotes", "complete or delete that line"
        )
    if quote.is_open:
        return FileProblem(where, f"line {quote.line} opens a quote that is never closed", _QUOTE)
    if quote.last > quote.line:
        return FileProblem(where, f"a stray quote joins lines {quote.line} to {quote.last} into one row", _QUOTE)
    return FileProblem(where, f"line {quote.line} has a quote that is not doubled, and is dropped", _QUOTE, fatal=False)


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
                raise _BadQuote(line, reader.line_num, is_open="expected after" not in str(error)) from error


def _separator(path: Path) -> str:
    return "\t" if suffix(path) == ".tsv" else ","


def _has(fields: list[str], names: Collection[str]) -> bool:
    return any(field.strip().lower() in names for field in fields)


def _are_names(fields: list[str]) -> bool:
    return not any(map(_is_sentence, fields))


def _is_sentence(field: str) -> bool:
    """Not `Sr. No.`, and not a survey's question: both are names of columns."""
    words = len(field.split())
    return field.endswith("。") or (words > 2 and field.endswith((".", "!"))) or (words > 8 and "?" not in field)


def _header_below(rows: list[Record]) -> int | None:
    """The first full row of names under a first line that has a single cell, and that one with a space in it."""
    title, *rest = rows[0][1]
    if any(rest) or " " not in title.strip():
        return None
    full = next(((line, fields) for line, fields in rows[1:] if len(fields) > 1 and all(fields)), None)
    return full[0] if full and all(field.isidentifier() for field in full[1]) else None
