"""Judges the rows of a TRL trainer while it prepares them, so that nothing is tokenized twice."""

from collections.abc import Iterator, Sequence, Sized
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trainguard.checks.data.facts import ChatMismatch, DroppedContent, DroppedRows, Truncation
from trainguard.checks.data.readers.chat import answer_start, read_mismatches
from trainguard.checks.data.readers.examples import read_examples
from trainguard.checks.data.readers.files import json_file
from trainguard.checks.data.readers.files.lines import format_of
from trainguard.checks.data.readers.tokenized_rows import id_columns, is_cut_at_limit, read_dropped, read_truncation
from trainguard.compat.trl_preparation import WATCHED, WITH_PROMPTS, Preparation, as_stored, tapped
from trainguard.core.findings import summarise
from trainguard.engine.errors import internal_error
from trainguard.engine.reporter import Reporter
from trainguard.preflight.scan.duplicates import report_duplicates

READ_EXAMPLES = 20_000


def watching_preparation(reporter: Reporter, files: Sequence[Path] = ()) -> AbstractContextManager[None]:
    """Emit the facts of every TRL trainer that is built inside. A faulty row is looked for in `files`."""
    tried: set[tuple[int, str]] = set()
    measured: set[tuple[int, str]] = set()

    def on_rows(preparation: Preparation, rows: Any) -> None:
        key = id(preparation.trainer), preparation.split
        columns = set(rows.column_names or ())
        tokenized = bool(id_columns(columns))
        try:
            if key not in tried:
                tried.add(key)
                if not (tokenized or preparation.formatted):
                    _read_texts(reporter, preparation, rows, files)
            if key not in measured and (tokenized or not isinstance(rows, Sized)):
                measured.add(key)
                WATCHED.add(preparation.trainer)
                report_duplicates(reporter, preparation.split, as_stored(rows))
                if "completion_ids" not in columns:  # Those are measured once the rows without room are dropped.
                    _measure(reporter, preparation, rows)
        except Exception as error:
            reporter.emit(internal_error("data", error))

    def on_filter(preparation: Preparation, rows: Any, kept: Any) -> None:
        try:
            if not isinstance(kept, Sized):
                reporter.skip("a streaming dataset is filtered only as it is read", DroppedRows)
                return
            reporter.emit(read_dropped(kept, rows, preparation.limit), preparation.split)
            if dropped := len(rows) - len(kept):
                summarise(reporter.report, preparation.split, {"dropped_rows": dropped, "given_rows": len(rows)})
            if "completion_ids" in rows.column_names:
                _measure(reporter, preparation, kept)
        except Exception as error:
            reporter.emit(internal_error("data", error))

    return tapped(on_rows, on_filter)


def _read_texts(reporter: Reporter, preparation: Preparation, rows: Any, files: Sequence[Path]) -> None:
    sources = files or [Path(name) for name in rows.info.download_checksums or ()]
    if reporter.wants(ChatMismatch, DroppedContent):
        for fact in read_mismatches(rows, preparation.tokenizer, preparation.template, preparation.text_column):
            reporter.emit(replace(fact, location=_locate(fact.texts, sources)), preparation.split)
        reporter.checked(ChatMismatch, DroppedContent)
    if preparation.split == "train":
        eos = getattr(getattr(preparation.tokenizer, "tokenizer", preparation.tokenizer), "eos_token", None)
        if examples := read_examples(rows, preparation.args, eos, READ_EXAMPLES):
            WITH_PROMPTS[preparation.trainer] = examples.answer_column
            reporter.emit(examples, "train")


def _measure(reporter: Reporter, preparation: Preparation, rows: Any) -> None:
    if preparation.limit is None:
        return
    if not isinstance(rows, Sized):
        reporter.skip("a streaming dataset is truncated only as it is read", Truncation)
    elif len(rows) and is_cut_at_limit(rows.column_names):  # type: ignore[attr-defined]
        start = partial(answer_start, preparation.tokenizer, preparation.template)
        truncation = read_truncation(rows, preparation.limit, keeps_end=preparation.keeps_end, answer_start=start)
        reporter.emit(truncation, preparation.split)
        figures = {"truncated": truncation.too_long / truncation.rows, "limit": truncation.limit}
        summarise(reporter.report, preparation.split, figures | {"measured_rows": truncation.rows})


def _locate(texts: frozenset[str], files: Sequence[Path]) -> str | None:
    """Finds a row by its content, since mixing, splitting and shuffling change its index."""
    for file in files:
        if format_of(file) == "json" and file.is_file():
            for line, row in json_file.objects(file):
                if texts <= set(_strings(row)):
                    return f"{file}:{line}"
    return str(files[0]) if len(files) == 1 else None


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _strings(part)
