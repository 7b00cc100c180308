"""Lays out the rows that a report shows token by token, and counts the lengths of a live run's first batches."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from trainguard.batches.documents import documents
from trainguard.checks.labels.readers.token_decoder import TokenDecoder
from trainguard.core.facts.batch import IGNORE, Batch, is_ids_key
from trainguard.core.facts.setup import Setup
from trainguard.core.facts.supervision import Supervision
from trainguard.core.findings import Finding, Report, skip
from trainguard.core.masking import MASK, secrets_in
from trainguard.core.report_data import Role, Span, Token, TokenRow
from trainguard.core.settings import CheckOptions
from trainguard.engine.log import logger
from trainguard.inspection.source import describe

MEASURED_BATCHES = 64
MAX_NAMED_ROWS = 4
# An abridged row keeps both ends of each span, since faults in masks lie at the borders.
_SPAN_END, _ROW_TOKENS = 160, 2048


class SampleCollector:
    """Keeps the first rows, and one for each finding that a batch leads to."""

    def __init__(self, report: Report, setup: Setup, options: CheckOptions, *, live: bool) -> None:
        self._report = report
        self._data = data = report._data
        data.rows.clear()
        data.lengths.clear()
        data.limit, data.positions = length_limit(setup.args), setup.model.max_positions
        self._layout = TokenRows(setup, abridged=options.shortens_rows)
        self._wanted, self._named = options.shown_rows, MAX_NAMED_ROWS if options.shortens_rows else 0
        self._measured = MEASURED_BATCHES if live else 0

    def take(self, supervision: Supervision, findings: list[Finding]) -> None:
        """`findings` are the new ones that this batch has led to."""
        number = supervision.batch.number
        try:
            if number <= self._measured and supervision.ids is not None:
                self._data.lengths.update(_lengths(supervision))
            if self._wanted or (findings and self._named):
                self._keep(supervision, number, findings)
        except Exception as error:  # The label rules go on without the picture.
            self._wanted = self._named = self._measured = 0
            reason = f"trainguard itself failed to show the rows: {describe(error)}"
            skip(self._report, "report", reason, incomplete=True)
            logger.warning("%s", reason)

    def _keep(self, supervision: Supervision, number: int, findings: list[Finding]) -> None:
        available, rows = _places(supervision), supervision.batch.rows
        first = list(available[: self._wanted])
        self._wanted = self._wanted - len(first) if available else 0
        named = {finding.rows[0] for finding in findings if finding.rows}
        others = [at for at in available[len(first) :] if at < len(rows) and rows[at] in named][: self._named]
        self._named -= len(others)
        for place in first + others:
            self._data.rows += self._layout.of(supervision, place, number)


def length_limit(args: Any) -> int | None:
    """The length at which rows were cut, where the trainer does the cutting. Packing loses nothing."""
    return None if getattr(args, "packing", False) else getattr(args, "max_length", None)


def _lengths(supervision: Supervision) -> list[int]:
    assert supervision.ids is not None
    rows, width = supervision.ids.shape
    if supervision.batch.offsets:
        return np.diff([*supervision.batch.offsets, width]).tolist()
    return [width] * rows if supervision.mask is None else [int(np.count_nonzero(row)) for row in supervision.mask]


def _places(supervision: Supervision) -> range:
    """The data rows that a batch has. A flattened batch is one."""
    batch = supervision.batch
    size = next((column.shape[0] for key, column in batch.columns.items() if _is_text(batch, key)), 0)
    return range(size // 2 if size == 2 * len(batch.rows) else size)


class TokenRows:
    def __init__(self, setup: Setup, *, abridged: bool) -> None:
        self._decoder, self._abridged = TokenDecoder(setup.tokenizer), abridged
        self._spells_labels = bool(setup.model.vocabulary)

    def of(self, supervision: Supervision, place: int, number: int) -> Iterator[TokenRow]:
        """Each sequence of one row of the `number`th batch: there are two for a pair, or for an encoder and decoder."""
        batch = supervision.batch
        title = f"batch {number}, {_row_name(batch, place, len(_places(supervision)))}"
        if supervision.ids is None:
            for key in batch.columns:
                if is_ids_key(key) and _is_text(batch, key):
                    rows = self._other_column(batch, key, place, title)
                    yield from (replace(row, beside=key.startswith("rejected")) for row in rows)
        elif len(supervision.ids) == 2 * len(batch.rows):
            # Preference batches stack all chosen answers on all rejected ones.
            yield self._inputs(supervision, place, f"{title}, chosen")
            yield replace(self._inputs(supervision, place + len(batch.rows), f"{title}, rejected"), beside=True)
        else:
            yield self._inputs(supervision, place, f"{title}, encoder" if supervision.kind == "seq2seq" else title)
        if supervision.kind == "seq2seq" and _is_text(batch, "labels"):
            labels = batch.array("labels")[place]
            yield self._row(f"{title}, labels", labels, _roles(np.ones(len(labels), bool), labels != IGNORE))

    def _inputs(self, supervision: Supervision, place: int, title: str) -> TokenRow:
        assert supervision.ids is not None
        batch, ids = supervision.batch, supervision.ids[place]
        trained, targets, note = None, {}, ""
        if supervision.kind in ("causal", "tokens") and supervision.trained is not None:
            trained = supervision.trained[place]
        elif (mask := _beside(batch, "completion_mask", "input_ids")) is not None:
            trained = mask[place]
        elif (column := batch.columns.get("labels")) is not None and column.shape == supervision.ids.shape[:1]:
            note = f"label {batch.values['labels'][place].item():g}"
        elif supervision.kind == "prompts":
            note = "a prompt, which the policy continues"
        elif supervision.kind != "seq2seq":
            note = "which tokens the loss trains is not known"
        if "completion_mask" in batch.columns and "label" in batch.values:
            note = "desirable" if batch.values["label"][place] else "undesirable"
        if supervision.kind == "tokens" and (labels := _beside(batch, "labels", "input_ids")) is not None:
            spell = self._decoder.text if self._spells_labels else str
            targets = {at: spell(label) for at, label in enumerate(labels[place].tolist()) if label != IGNORE}
        document = documents(batch, supervision.real)[1][place]
        return self._row(title, ids, _roles(supervision.real[place], trained), document, targets, note)

    def _other_column(self, batch: Batch, key: str, place: int, title: str) -> Iterator[TokenRow]:
        if place < len(ids := batch.array(key)):
            mask = _beside(batch, key.replace("input_ids", "attention_mask"), key)
            real = np.ones(ids.shape[1], bool) if mask is None else mask[place]
            yield self._row(f"{title}, {key}", ids[place], _roles(real, None))

    def _row(
        self,
        title: str,
        ids: np.ndarray,
        roles: list[Role],
        document: np.ndarray | None = None,
        targets: dict[int, str] | None = None,
        note: str = "",
    ) -> TokenRow:
        keys = list(zip(roles, [0] * len(roles) if document is None else document.tolist(), strict=True))
        starts = [at for at in range(len(keys)) if at == 0 or keys[at] != keys[at - 1]]
        spans: list[Span] = []
        shown = 0
        for start, end in pairwise([*starts, len(keys)]):
            if self._abridged and shown >= _ROW_TOKENS:
                return TokenRow(title, dict(Counter(roles)), tuple(spans), note, len(keys) - start)
            spans.append(Span(*keys[start], _masked(self._tokens(ids[start:end].tolist(), start, targets or {}))))
            shown += len(spans[-1].tokens)
        return TokenRow(title, dict(Counter(roles)), tuple(spans), note)

    def _tokens(self, ids: list[int], start: int, targets: dict[int, str]) -> tuple[Token | int, ...]:
        if self._abridged and len(ids) > 3 * _SPAN_END and len(set(ids)) > 1:
            tail = len(ids) - _SPAN_END
            first, last = self._tokens(ids[:_SPAN_END], start, targets), self._tokens(ids[tail:], start + tail, targets)
            return (*first, tail - _SPAN_END, *last)
        if start in targets:
            return tuple(Token(self._decoder.text(i), (i,), targets.get(at)) for at, i in enumerate(ids, start))
        return tuple(self._decoder.tokens(ids))


def _masked(tokens: tuple[Token | int, ...]) -> tuple[Token | int, ...]:
    """A secret in the training text is spread over many tokens, whose ids would give it away too."""
    texts = [token.text if isinstance(token, Token) else "..." for token in tokens]
    secrets, places = secrets_in("".join(texts)), pairwise(accumulate(map(len, texts), initial=0))
    return tuple(
        Token(MASK, ()) if any(start < last and first < end for first, last in secrets) else token
        for token, (start, end) in zip(tokens, places, strict=True)
    )


def _roles(real: np.ndarray, trained: np.ndarray | None) -> list[Role]:
    if trained is None:
        return ["input" if seen else "padding" for seen in real.tolist()]
    names: tuple[Role, ...] = ("padding", "trained padding", "masked", "trained")
    return [names[code] for code in (2 * real + trained).tolist()]


def _row_name(batch: Batch, place: int, size: int) -> str:
    if len(batch.rows) == size:
        return f"train row {batch.rows[place]}"
    if size == 1 and batch.rows:
        return f"train rows {' '.join(map(str, batch.rows))}"
    return f"place {place}"


def _is_text(batch: Batch, key: str) -> bool:
    column = batch.columns.get(key)
    if column is None or len(column.shape) != 2 or column.high is None:
        return False
    return is_ids_key(key) or key == "labels"


def _beside(batch: Batch, key: str, ids_key: str) -> np.ndarray | None:
    """A mask or an integer column, if it has a value for each token."""
    if (column := batch.columns.get(key)) is None or column.shape != batch.columns[ids_key].shape:
        return None
    return batch.mask(key) if key.endswith("mask") else batch.array(key) if column.integer else None
