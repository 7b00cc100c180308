"""Judges the rows of a TRL trainer while it prepares them, so that nothing is tokenized twice."""

import json
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainguard.compat.trl_preparation import WATCHED, Preparation, tapped
from trainguard.engine.errors import internal_error
from trainguard.engine.reporter import Reporter
from trainguard.facts.data import ChatMismatch, Truncation
from trainguard.findings import Skipped, summarise
from trainguard.inspection.chat import read_mismatches
from trainguard.preflight.scan.truncation import is_tokenized, read_truncation


@contextmanager
def watching_preparation(reporter: Reporter, files: Sequence[Path] = ()) -> Iterator[None]:
    """Emit the facts of every TRL trainer that is built inside. A faulty row is looked for in `files`."""
    tried: set[tuple[int, str]] = set()
    measured: set[tuple[int, str]] = set()

    def on_rows(preparation: Preparation, rows: Any) -> None:
        key = id(preparation.trainer), preparation.split
        tokenized = is_tokenized(rows.column_names or [])
        try:
            if key not in tried:
                tried.add(key)
                if not (tokenized or preparation.formatted) and reporter.wants(ChatMismatch):
                    _try_template(reporter, preparation, rows, files)
            if key not in measured and (tokenized or not isinstance(rows, Sized)):
                measured.add(key)
                WATCHED.add(preparation.trainer)
                _measure(reporter, preparation, rows)
        except Exception as error:
            reporter.emit(internal_error("data", error))

    with tapped(on_rows):
        yield


def _try_template(reporter: Reporter, preparation: Preparation, rows: Any, files: Sequence[Path]) -> None:
    sources = files or [Path(name) for name in rows.info.download_checksums or ()]
    for mismatch in read_mismatches(rows, preparation.tokenizer, preparation.template, preparation.text_column):
        reporter.emit(replace(mismatch, location=_locate(mismatch.texts, sources)), preparation.split)


def _measure(reporter: Reporter, preparation: Preparation, rows: Any) -> None:
    if preparation.limit is None:
        return
    if not isinstance(rows, Sized):
        if reporter.wants(Truncation):
            reporter.emit(Skipped("answers-truncated", "a stream is cut as it is read"))
    elif len(rows):
        truncation = read_truncation(rows, preparation.limit, keeps_end=preparation.keeps_end)
        reporter.emit(truncation, preparation.split)
        figures = {"truncated": truncation.too_long / truncation.rows, "limit": truncation.limit}
        summarise(reporter.report, preparation.split, figures)


def _locate(texts: frozenset[str], files: Sequence[Path]) -> str | None:
    """By what the row says, since mixing, splitting and shuffling change its number."""
    for file in files:
        if file.suffix.lower() in (".json", ".jsonl", ".ndjson") and file.is_file():
            with file.open("rb") as lines:
                for number, line in enumerate(lines, 1):
                    with suppress(ValueError, RecursionError):
                        if texts <= set(_strings(json.loads(line))):
                            return f"{file}:{number}"
    return str(files[0]) if len(files) == 1 else None


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _strings(part)
