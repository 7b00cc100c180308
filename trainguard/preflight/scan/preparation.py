"""Judges the rows of a TRL trainer while it prepares them, so that nothing is tokenized twice."""

from collections.abc import Iterator, Sequence, Sized
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from trainguard.compat.trl_preparation import WATCHED, Preparation, tapped
from trainguard.engine.errors import internal_error
from trainguard.engine.reporter import Reporter
from trainguard.facts.batch import IGNORE
from trainguard.facts.data import ChatMismatch, Truncation
from trainguard.findings import MAX_ROWS, summarise
from trainguard.inspection.chat import read_mismatches
from trainguard.preflight.data_files import json_file
from trainguard.preflight.data_files.lines import format_of

_PAIR = ("prompt_ids", "chosen_ids", "rejected_ids")
_MASKS = {"labels": IGNORE, "completion_mask": 0, "assistant_masks": 0}
"""Each column's value for a token that is no part of an answer."""
_BATCH_ROWS = 1000


def watching_preparation(reporter: Reporter, files: Sequence[Path] = ()) -> AbstractContextManager[None]:
    """Emit the facts of every TRL trainer that is built inside. A faulty row is looked for in `files`."""
    tried: set[tuple[int, str]] = set()
    measured: set[tuple[int, str]] = set()

    def on_rows(preparation: Preparation, rows: Any) -> None:
        key = id(preparation.trainer), preparation.split
        columns = set(rows.column_names or ())
        tokenized = "input_ids" in columns or set(_PAIR) <= columns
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

    return tapped(on_rows)


def _try_template(reporter: Reporter, preparation: Preparation, rows: Any, files: Sequence[Path]) -> None:
    sources = files or [Path(name) for name in rows.info.download_checksums or ()]
    for mismatch in read_mismatches(rows, preparation.tokenizer, preparation.template, preparation.text_column):
        reporter.emit(replace(mismatch, location=_locate(mismatch.texts, sources)), preparation.split)
    reporter.checked(ChatMismatch)


def _measure(reporter: Reporter, preparation: Preparation, rows: Any) -> None:
    if preparation.limit is None:
        return
    if not isinstance(rows, Sized):
        reporter.skip("a stream is cut as it is read", Truncation)
    elif len(rows):
        truncation = _read_truncation(rows, preparation.limit, keeps_end=preparation.keeps_end)
        reporter.emit(truncation, preparation.split)
        figures = {"truncated": truncation.too_long / truncation.rows, "limit": truncation.limit}
        summarise(reporter.report, preparation.split, figures)


def _locate(texts: frozenset[str], files: Sequence[Path]) -> str | None:
    """By what the row says, since mixing, splitting and shuffling change its number."""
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


def _read_truncation(dataset: Any, limit: int, *, keeps_end: bool) -> Truncation:
    """What a length limit takes from tokenized rows. `dataset` is an Arrow data set with at least one row."""
    columns = dataset.column_names
    wanted = [name for name in ("input_ids", *_MASKS) if name in columns] if "input_ids" in columns else list(_PAIR)
    tables = dataset.select_columns(wanted).with_format("arrow").iter(_BATCH_ROWS)
    length, start, end = np.concatenate([_spans(table) for table in tables], axis=1)
    # With no token masked, only a conversation is known to end in an answer.
    answered = (end > start) & ("messages" in columns or bool(np.any(end - start < length)))
    if keeps_end:
        start, end = length - end, length - start
    needed = np.where(answered, end, 0)
    cut = np.flatnonzero(needed > limit)
    return Truncation(
        rows=len(length),
        limit=limit,
        too_long=int(np.count_nonzero(length > limit)),
        cut=len(cut),
        lost=int(np.count_nonzero(answered & (start >= limit))),
        enough=int(np.quantile(needed, 0.99, method="inverted_cdf")),
        examples=tuple(cut[:MAX_ROWS].tolist()),
    )


def _spans(table: Any) -> np.ndarray:
    """Each row's length, and where its answers start and end."""
    if "input_ids" not in table.column_names:
        prompt, chosen, rejected = (_lengths(table[name]) for name in _PAIR)
        length = prompt + np.maximum(chosen, rejected)
        return np.stack([length, prompt, length])
    length = _lengths(table["input_ids"])
    masks = [
        pc.list_flatten(table[name]).to_numpy() != outside
        for name, outside in _MASKS.items()
        if name in table.column_names and np.array_equal(_lengths(table[name]), length)
    ]
    if not masks:
        return np.stack([length, np.zeros_like(length), length])
    inside = np.flatnonzero(np.logical_and.reduce(masks))
    offsets = length.cumsum() - length
    first, after = np.searchsorted(inside, offsets), np.searchsorted(inside, offsets + length)
    inside = np.append(inside, 0)  # For the rows that have no answer.
    return np.stack([length, *np.where(after > first, [inside[first] - offsets, inside[after - 1] + 1 - offsets], 0)])


def _lengths(column: Any) -> np.ndarray:
    return np.asarray(pc.list_value_length(column).fill_null(0).to_numpy(), np.int64)
