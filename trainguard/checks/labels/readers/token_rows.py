"""Lays out a row of a batch token by token, as a report shows it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from trainguard.batches.documents import documents
from trainguard.checks.labels.readers.token_decoder import TokenDecoder
from trainguard.core.facts.batch import IGNORE, Batch, is_ids_key
from trainguard.core.facts.setup import Setup
from trainguard.core.facts.supervision import Supervision
from trainguard.core.masking import MASK, secrets_in
from trainguard.core.report_data import Role, Span, Token, TokenRow

# A shortened row keeps both ends of each span, since masking errors are at the boundaries.
_TOKENS_PER_SPAN_END, _MAX_ROW_TOKENS = 160, 2048


def row_indices(supervision: Supervision) -> range:
    """The indices of a batch's rows. A flattened batch has one row, and a preference pair counts as one."""
    batch = supervision.batch
    size = next((column.shape[0] for key, column in batch.columns.items() if _is_text(batch, key)), 0)
    return range(size // 2 if size == 2 * len(batch.rows) else size)


class TokenRows:
    def __init__(self, setup: Setup, *, abridged: bool) -> None:
        self._decoder, self._abridged = TokenDecoder(setup.tokenizer), abridged
        self._labels_are_tokens = bool(setup.model.vocabulary)

    def of(self, supervision: Supervision, index: int, number: int) -> Iterator[TokenRow]:
        """Each sequence of one row of the `number`th batch: there are two for a pair, or for an encoder and decoder."""
        batch = supervision.batch
        title = f"batch {number}, {_row_name(batch, index, len(row_indices(supervision)))}"
        if supervision.ids is None:
            for key in batch.columns:
                if is_ids_key(key) and _is_text(batch, key):
                    rows = self._other_column(batch, key, index, title)
                    yield from (replace(row, beside=key.startswith("rejected")) for row in rows)
        elif len(supervision.ids) == 2 * len(batch.rows):
            # Preference batches hold all chosen rows, then all rejected rows.
            yield self._inputs(supervision, index, f"{title}, chosen")
            yield replace(self._inputs(supervision, index + len(batch.rows), f"{title}, rejected"), beside=True)
        else:
            yield self._inputs(supervision, index, f"{title}, encoder" if supervision.kind == "seq2seq" else title)
        if supervision.kind == "seq2seq" and _is_text(batch, "labels"):
            labels = batch.array("labels")[index]
            yield self._row(f"{title}, labels", labels, _roles(np.ones(len(labels), bool), labels != IGNORE))

    def _inputs(self, supervision: Supervision, index: int, title: str) -> TokenRow:
        assert supervision.ids is not None
        batch, ids = supervision.batch, supervision.ids[index]
        trained, targets, note = None, {}, ""
        if supervision.kind in ("causal", "tokens") and supervision.trained is not None:
            trained = supervision.trained[index]
        elif (mask := _per_token_column(batch, "completion_mask", "input_ids")) is not None:
            trained = mask[index]
        elif (column := batch.columns.get("labels")) is not None and column.shape == supervision.ids.shape[:1]:
            note = f"label {batch.values['labels'][index].item():g}"
        elif supervision.kind == "prompts":
            note = "a prompt, which the policy continues"
        elif supervision.kind != "seq2seq":
            note = "which tokens the loss trains is not known"
        if "completion_mask" in batch.columns and "label" in batch.values:
            note = "desirable" if batch.values["label"][index] else "undesirable"
        if supervision.kind == "tokens" and (labels := _per_token_column(batch, "labels", "input_ids")) is not None:
            label_text = self._decoder.text if self._labels_are_tokens else str
            targets = {at: label_text(label) for at, label in enumerate(labels[index].tolist()) if label != IGNORE}
        document = documents(batch, supervision.real)[1][index]
        return self._row(title, ids, _roles(supervision.real[index], trained), document, targets, note)

    def _other_column(self, batch: Batch, key: str, index: int, title: str) -> Iterator[TokenRow]:
        if index < len(ids := batch.array(key)):
            mask = _per_token_column(batch, key.replace("input_ids", "attention_mask"), key)
            real = np.ones(ids.shape[1], bool) if mask is None else mask[index]
            yield self._row(f"{title}, {key}", ids[index], _roles(real, None))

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
            if self._abridged and shown >= _MAX_ROW_TOKENS:
                return TokenRow(title, dict(Counter(roles)), tuple(spans), note, len(keys) - start)
            spans.append(
                Span(*keys[start], _without_secrets(self._tokens(ids[start:end].tolist(), start, targets or {})))
            )
            shown += len(spans[-1].tokens)
        return TokenRow(title, dict(Counter(roles)), tuple(spans), note)

    def _tokens(self, ids: list[int], start: int, targets: dict[int, str]) -> tuple[Token | int, ...]:
        if self._abridged and len(ids) > 3 * _TOKENS_PER_SPAN_END and len(set(ids)) > 1:
            tail = len(ids) - _TOKENS_PER_SPAN_END
            first, last = (
                self._tokens(ids[:_TOKENS_PER_SPAN_END], start, targets),
                self._tokens(ids[tail:], start + tail, targets),
            )
            return (*first, tail - _TOKENS_PER_SPAN_END, *last)
        if start in targets:
            return tuple(Token(self._decoder.text(i), (i,), targets.get(at)) for at, i in enumerate(ids, start))
        return tuple(self._decoder.tokens(ids))


def _without_secrets(tokens: tuple[Token | int, ...]) -> tuple[Token | int, ...]:
    """A secret in the training text is spread over many tokens, whose ids would give it away too."""
    texts = [token.text if isinstance(token, Token) else "..." for token in tokens]
    secrets, extents = secrets_in("".join(texts)), pairwise(accumulate(map(len, texts), initial=0))
    return tuple(
        Token(MASK, ()) if any(start < last and first < end for first, last in secrets) else token
        for token, (start, end) in zip(tokens, extents, strict=True)
    )


def _roles(real: np.ndarray, trained: np.ndarray | None) -> list[Role]:
    if trained is None:
        return ["input" if seen else "padding" for seen in real.tolist()]
    names: tuple[Role, ...] = ("padding", "trained padding", "masked", "trained")
    return [names[code] for code in (2 * real + trained).tolist()]


def _row_name(batch: Batch, index: int, size: int) -> str:
    if len(batch.rows) == size:
        return f"train row {batch.rows[index]}"
    if size == 1 and batch.rows:
        return f"train rows {' '.join(map(str, batch.rows))}"
    return f"place {index}"


def _is_text(batch: Batch, key: str) -> bool:
    column = batch.columns.get(key)
    if column is None or len(column.shape) != 2 or column.high is None:
        return False
    return is_ids_key(key) or key == "labels"


def _per_token_column(batch: Batch, key: str, ids_key: str) -> np.ndarray | None:
    """A mask or an integer column, if it has a value for each token."""
    if (column := batch.columns.get(key)) is None or column.shape != batch.columns[ids_key].shape:
        return None
    return batch.mask(key) if key.endswith("mask") else batch.array(key) if column.integer else None
