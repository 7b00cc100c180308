"""Finds the indices in a batch that appear to be out of range.

Such an index is only a candidate, because the model or the loss may remap it first. A `ForwardTrace` follows it. The
values that turn out to be valid, and what the trace learns about the model, are kept here so that they are not traced
again on every step.
"""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from math import inf

import numpy as np

from trainguard.core.facts.batch import IGNORE, Batch, is_ids_key
from trainguard.core.facts.forward import IndexKind, IndexOutOfRange
from trainguard.core.facts.setup import ModelFacts, Setup, Table
from trainguard.tracing.column_limits import ColumnLimits

# Position embeddings reserve a few rows (two in OPT, BART and RoBERTa), so lengths this near the limit are traced.
_RESERVED_POSITIONS = 4
_MAX_CLEARED_VALUES = 4096
_SEQUENCE_KEYS = ("ids", "labels", "tokens")
_LABEL_KEYS = ("labels", "label", "shift_labels")


class IndexBounds:
    def __init__(self, setup: Setup) -> None:
        self.model = model = setup.model
        self.library_pass = setup.library_pass
        self._fuses_loss = setup.library_pass and bool(model.vocabulary) and (setup.fused_loss or model.fuses_loss)
        self.tables: dict[str, Table] = {}
        """For each column, the embedding in which a trace saw it being looked up."""
        self.met = ColumnLimits()
        self.classes = model.vocabulary or model.classes
        self.positions = _declared_positions(model)
        """The learned position embedding, and how many tokens it holds."""
        self._unknown_embeddings = set(model.other_tables)
        self._max_safe_length = self._safe_length()
        self._cleared_lengths = (0, 0, 0)
        self._cleared_values: dict[Hashable, set[int]] = {}
        self._unbounded_labels: set[str] = set()

    def candidates(self, batch: Batch) -> list[IndexOutOfRange]:
        found = []
        for key, (_, _, _, low, high) in batch.columns.items():
            if high is None or low is None or (bound := self._bound(key, batch)) is None:
                continue
            kind, limit, location = bound
            if low < 0 or high >= limit:
                cleared = self._cleared_values.get((key, *batch.columns), ())
                if values := [value for value in _outside(batch, key, kind, limit) if value not in cleared]:
                    found.append(IndexOutOfRange(kind, values[0], limit, location, key, batch, proven=False))
        if (
            self._max_safe_length is not None
            and (longest := _sequence_key(batch))
            and self._is_longest_so_far(batch, longest)
        ):
            table, max_tokens = self.positions or (None, self._max_safe_length)
            length, location = self.length(batch, longest), table.path if table else None
            found.append(IndexOutOfRange("position", length, max_tokens, location, longest, batch, proven=False))
        return found

    def certain(self, candidates: list[IndexOutOfRange]) -> IndexOutOfRange | None:
        """A label that a library's fused loss would pass to its kernel. An id that is out of range comes first."""
        if not self._fuses_loss or any(candidate.kind == "token" for candidate in candidates):
            return None
        return next((replace(each, proven=True) for each in candidates if each.kind == "label"), None)

    def limited(self, batch: Batch) -> set[IndexKind]:
        """The kinds of index that the batch has, and for which the model has a limit."""
        bounds = [self._bound(key, batch) for key, column in batch.columns.items() if column.high is not None]
        kinds: set[IndexKind] = {bound[0] for bound in bounds if bound is not None}
        if self._max_safe_length is not None and _sequence_key(batch):
            kinds.add("position")
        return kinds

    def allowed(self, key: str) -> int | None:
        """One more than the largest value that the column may hold, as far as is known."""
        bound = self._bound("input_ids" if key in ("prompt_ids", "chosen_ids", "rejected_ids") else key)
        return None if bound is None else bound[1]

    def is_too_long(self, candidate: IndexOutOfRange) -> bool:
        return self.positions is not None and candidate.value > self.positions[1]

    def safe_ranges(self, batch: Batch) -> list[tuple[str, float, float]]:
        """For each column with a limit: the exclusive maximum value and the maximum length that need no trace."""
        longest = inf if self._max_safe_length is None else max(self._max_safe_length, min(self._cleared_lengths))
        ranges = []
        for key, column in batch.columns.items():
            bound, are_positions = self._bound(key, batch), batch.unprefixed(key) == "position_ids"
            limit = min(inf if bound is None else bound[1], longest if are_positions else inf, self.met.size(key))
            length = longest if len(column.shape) > 1 and key.endswith(_SEQUENCE_KEYS) else inf
            if column.high is not None and min(limit, length) < inf:
                ranges.append((key, limit, length))
        return ranges

    def length(self, batch: Batch, key: str) -> int:
        """How many positions the batch needs."""
        size, last, real = _lengths(batch, key)
        skips_padding = self.positions is not None and self.positions[0].padding_index is not None
        length = last if f"{batch.prefix(key)}position_ids" in batch.columns else real if skips_padding else size
        return length + self.model.virtual_tokens

    def clear(self, candidates: Iterable[IndexOutOfRange], *, saw_loss: bool) -> None:
        """Remember that the model accepts these candidates."""
        for candidate in candidates:
            batch, key = candidate.batch, candidate.key or ""
            if candidate.kind == "position":
                size, last, real = map(max, self._cleared_lengths, _lengths(batch, key))
                self._cleared_lengths = (size, last, real)
            elif candidate.kind == "label" and not saw_loss:
                self._unbounded_labels.add(key)
            else:
                cleared = self._cleared_values.setdefault((key, *batch.columns), set())
                if len(cleared) < _MAX_CLEARED_VALUES:
                    cleared.update(_outside(batch, key, candidate.kind, candidate.limit))

    def learn_positions(self, table: Table, first_row: int) -> None:
        reserved = max(first_row, 0 if table.padding_index is None else table.padding_index + 1)
        if self.positions is None or self.positions[0] == table or table.rows - reserved < self.positions[1]:
            self.positions = (table, table.rows - reserved)
        self.learn_role(table)

    def learn_role(self, table: Table) -> None:
        self._unknown_embeddings.discard(table)
        self._max_safe_length = self._safe_length()

    def _safe_length(self) -> int | None:
        sizes = [table.rows for table in self._unknown_embeddings]
        sizes += filter(None, [self.positions and self.positions[1], self.model.max_positions])
        return min(sizes) - _RESERVED_POSITIONS - self.model.virtual_tokens if sizes else None

    def _is_longest_so_far(self, batch: Batch, key: str) -> bool:
        size = batch.columns[key].shape[-1]
        last = _last_position(batch, key) or size
        if max(size, last) <= (self._max_safe_length or 0) or max(size, last) <= min(self._cleared_lengths):
            return False
        return any(now > before for now, before in zip(_lengths(batch, key), self._cleared_lengths, strict=True))

    def _bound(self, key: str, batch: Batch | None = None) -> tuple[IndexKind, int, str | None] | None:
        model, table = self.model, self.tables.get(key)
        if key == "label" and model.vocabulary:  # In KTO this is a rating of the row, not a target token.
            return None
        if key in _LABEL_KEYS:
            return ("label", self.classes, None) if self.classes and key not in self._unbounded_labels else None
        if table is None and is_ids_key(key):
            table = model.decoder_tokens if key.startswith("decoder_") else model.tokens
        are_types = (key if batch is None else batch.unprefixed(key)) == "token_type_ids"
        if table is None and are_types:
            table = min(model.other_tables, key=lambda other: other.rows, default=None)
        if table is None:
            return None
        return "token type" if are_types else "token", table.rows, table.path


def _declared_positions(model: ModelFacts) -> tuple[Table, int] | None:
    for table in model.other_tables:
        if model.max_positions and 0 <= table.rows - model.max_positions <= _RESERVED_POSITIONS:
            return table, model.max_positions if table.padding_index is None else table.rows - table.padding_index - 1
    return None


def _outside(batch: Batch, key: str, kind: IndexKind, limit: int) -> list[int]:
    values = batch.array(key)
    outside = np.unique(values[(values < 0) | (values >= limit)]).tolist()
    return [value for value in outside if kind != "label" or value != IGNORE]


def _sequence_key(batch: Batch) -> str | None:
    """The longest column of token ids."""
    longest, size = None, 0
    for key, column in batch.columns.items():
        if column.high is not None and len(column.shape) > 1 and column.shape[-1] > size:
            longest, size = (key, column.shape[-1]) if key.endswith(_SEQUENCE_KEYS) else (longest, size)
    return longest


def _last_position(batch: Batch, key: str) -> int:
    column = batch.columns.get(f"{batch.prefix(key)}position_ids")
    return 0 if column is None or column.high is None else column.high + 1


def _lengths(batch: Batch, key: str) -> tuple[int, int, int]:
    """A model may count positions by the padded length, by `position_ids` or by the real tokens."""
    shape = batch.columns[key].shape
    mask = batch.columns.get(mask_key := f"{batch.prefix(key)}attention_mask")
    real = shape[-1]
    if mask is not None and mask.shape == shape:
        real = int(np.count_nonzero(batch.mask(mask_key), axis=-1).max())
    return shape[-1], _last_position(batch, key) or shape[-1], real
