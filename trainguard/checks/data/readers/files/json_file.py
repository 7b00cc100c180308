"""Finds problems in a JSON or JSON Lines file."""

import ast
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Any

from trainguard.checks.data.facts import FileProblem
from trainguard.checks.data.readers.files.lines import (
    MAX_ARRAY_BYTES,
    MIB,
    LineCounter,
    open_bytes,
    open_text,
    problem_at,
)
from trainguard.engine.bad_input import shortened

_KINDS = {str: "a string", int: "a number", float: "a number", bool: "true or false", list: "a list", dict: "an object"}
_USE_JSON_DUMPS = "write each row with json.dumps(row), one per line"
_NOT_SPACE = re.compile(r"\S")
# The loader infers the columns and their types from this many bytes of the first file.
_SCHEMA_BYTES = 10 * MIB
_MAX_LITERAL_CHARS = 100_000

Record = tuple[int, Any]


def why_unreadable(path: Path) -> FileProblem | None:
    for line, row in _records(path):
        if isinstance(row, FileProblem):
            return row
        if not isinstance(row, dict):
            fix = 'make each row an object, such as {"text": ...}'
            return problem_at(path, line, f"line {line} holds {kind(row)}, not an object", fix)
    return None


def schema_mismatch(paths: list[Path]) -> FileProblem | None:
    """Valid rows that do not share one schema: a key that first appears late, or else one whose type changes."""
    kinds: dict[str, str] = {}
    changed = None
    seen = 0
    for index, path in enumerate(paths):
        for line, row in objects(path):
            is_late = index > 0 or seen > _SCHEMA_BYTES
            seen += 0 if is_late else len(json.dumps(row))
            for key, value in row.items():
                now, before = kind(value), kinds.get(key)
                if is_late and (before is None or before == "null" != now):
                    cause = f"line {line} adds the key {shortened(key)!r}, which the first rows lack or leave null"
                    return problem_at(path, line, cause, "give every row the same keys, with values of the same type")
                if before in (None, "null"):
                    kinds[key] = now
                elif now not in (before, "null") and not changed:
                    cause = f"line {line} holds {now} in {shortened(key)!r}, where earlier rows hold {before}"
                    changed = problem_at(path, line, cause, "give that key the same type of value in every row")
    return changed


def row_problems(path: Path, needed: Collection[str], limit: int | None = None) -> Iterator[FileProblem]:
    """Rows in which a needed key is absent, null, or of another type than in most rows."""
    found: dict[tuple[str, str, str, str], LineCounter] = defaultdict(LineCounter)
    kinds: dict[str, dict[str, LineCounter]] = {name: defaultdict(LineCounter) for name in needed}
    for line, row in islice(objects(path), limit):
        for name in needed:
            if row.get(name) is None:
                found[_gap(name, row, needed)].add(line)
            else:
                kinds[name][kind(row[name])].add(line)
    for name, counters in kinds.items():
        usual = max(counters, key=lambda which: counters[which].count, default=None)
        for other in (other for other in counters if other != usual):
            what = f"{other} in {name!r}, where other rows hold {usual}"
            fix = (
                "put the value in double quotes"
                if (other, usual) == ("a number", "a string")
                else f"change the value to {usual}"
            )
            found["holds", "hold", what, f"{fix}, or delete the row"] = counters[other]
    yield from (lines.problem(path, *fault) for fault, lines in found.items())


def may_hold_other_than_text(path: Path, name: str) -> bool:
    """A quick search. Beyond its first chunk the loader turns such values into strings, so the dataset hides them."""
    pattern = re.compile(re.escape(json.dumps(name, ensure_ascii=False).encode()) + rb"\s*:\s*[-\d\[{tf]")
    with open_bytes(path) as file:
        while block := file.read(MIB) + file.readline(MIB):
            if pattern.search(block):
                return True
    return False


def kind(value: Any) -> str:
    return "null" if value is None else _KINDS.get(type(value), f"a {type(value).__name__}")


def literal(text: str) -> Any:
    """The value of a Python literal, or None."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python warns of odd escapes in what it parses.
            return ast.literal_eval(text.strip()) if len(text) <= _MAX_LITERAL_CHARS else None
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def _gap(name: str, row: dict[str, Any], needed: Collection[str]) -> tuple[str, str, str, str]:
    others = {key.strip().lower(): key for key in row if key not in needed}
    if name not in row and (near := get_close_matches(name.lower(), others, n=1, cutoff=0.75)):
        what = f"the key {others[near[0]]!r}, so {name!r} is None there"
        return "spells", "spell", what, f"spell it {name!r} in every row"
    what = f"null in {name!r}" if name in row else f"no key {name!r}, which becomes None"
    return "has", "have", what, "fill in the value, or delete the row"


def objects(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """A syntax error only ends the iteration, because the loader's parsers accept a little more than Python's."""
    return ((line, row) for line, row in _records(path) if isinstance(row, dict))


def _records(path: Path) -> Iterator[Record]:
    """Each row with the line that it starts on. A syntax error comes last, as a `FileProblem` instead of a row."""
    with open_text(path) as file:
        start = file.read(4096)
        file.seek(0)
        if re.match(r"\s*(\[|\{[^\n}]*\n\s*\")", start):  # An array, or objects that span lines.
            text = file.read(MAX_ARRAY_BYTES)
            if not file.read(1):
                yield from _document(path, text)
            return
        for number, text in enumerate(file, 1):
            try:
                if not text.isspace():
                    yield number, json.loads(text)
            except (ValueError, RecursionError) as error:
                yield number, _syntax(path, number, text, error, is_last=not file.read(4096).strip())
                return


def _document(path: Path, text: str) -> Iterator[Record]:
    def skip(position: int) -> int:
        return found.start() if (found := _NOT_SPACE.search(text, position)) else len(text)

    decoder, position, line, counted = json.JSONDecoder(), skip(0), 1, 0
    is_array = text.startswith("[", position)
    position = skip(position + is_array)
    if is_array and text.startswith("]", position) and skip(position + 1) == len(text):
        return
    try:
        while is_array or position < len(text):
            line, counted = line + text.count("\n", counted, position), position
            row, position = decoder.raw_decode(text, position)
            yield line, {"text": row} if is_array and isinstance(row, str) else row
            position = skip(position)
            if is_array and text.startswith("]", position):
                if (rest := skip(position + 1)) < len(text):
                    raise json.JSONDecodeError("Extra data", text, rest)
                return
            if is_array and not text.startswith(",", position):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, position)
            position = skip(position + is_array)
    except (ValueError, RecursionError) as error:
        line = min(getattr(error, "lineno", line), text.rstrip().count("\n") + 1)
        is_last = "\n" not in text[getattr(error, "pos", 0) :].rstrip()
        yield line, _syntax(path, line, text, error, is_last=is_last)


def _syntax(path: Path, line: int, text: str, error: Exception, *, is_last: bool) -> FileProblem:
    def at_line(cause: str, fix: str = _USE_JSON_DUMPS) -> FileProblem:
        return problem_at(path, line, f"line {line} {cause}", fix)

    if not isinstance(error, json.JSONDecodeError):
        return at_line("is nested too deeply, or holds too long a number", "simplify or delete the row")
    before, after = text[max(0, error.pos - 20) : error.pos], text[error.pos : error.pos + 20]
    near = f"column {error.colno}: {(before + after).strip()!r}"
    ends_early = not after.strip() or error.msg.startswith("Unterminated")
    breaks_in_text = error.msg.startswith("Invalid control") and after.startswith(("\n", "\r"))
    if is_last and (ends_early or breaks_in_text):
        return at_line("is cut off: the file ends inside a row", "copy the file again, or complete or delete that row")
    if after.startswith("\ufeff"):
        return at_line(
            "starts with a byte-order mark, which happens when files are concatenated",
            "delete that invisible character",
        )
    if error.msg == "Extra data":
        if after.startswith(","):
            return at_line("has a comma after the row", "delete the comma at the end of each line")
        return at_line(f"has more after the end of the JSON, at {near}")
    if (after.startswith(("]", "}")) and before.rstrip().endswith(",")) or "trailing comma" in error.msg:
        return at_line(f"has a trailing comma, at {near}", "delete the comma before the closing bracket")
    if "escape" in error.msg:
        return at_line(f"has a lone backslash, at {near}", f"write each backslash as \\\\, or {_USE_JSON_DUMPS}")
    if after.startswith(("//", "/*", "#", "```")):
        return at_line("has a comment or a Markdown fence, which JSON does not allow", "delete that line")
    if isinstance(literal(text), dict | list):
        return at_line("is Python, not JSON", "write each row with json.dumps(row), not str(row) or print(row)")
    if breaks_in_text:
        return at_line("ends inside a string", "write a line break within a string as \\n, and close the quotes")
    if error.msg.startswith("Invalid control"):
        return at_line(f"has a raw tab or control character, at {near}", f"write a tab as \\t, or {_USE_JSON_DUMPS}")
    if error.msg.startswith("Expecting ',' d") and before.rstrip(" ").endswith('"') and not ends_early:
        return at_line(f"has an unescaped quote or lacks a comma, at {near}", 'write a quote within a string as \\"')
    return at_line(f"is not JSON ({error.msg.lower()}), at {near}")
