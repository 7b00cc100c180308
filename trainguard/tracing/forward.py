"""Traces the forward pass of one batch: follows its indices to their embeddings, and explains any exception."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from trainguard.compat.models import is_dtensor, is_out_of_memory
from trainguard.core.facts.batch import Batch, is_ids_key
from trainguard.core.facts.crash import Crash
from trainguard.core.facts.forward import IndexKind, IndexOutOfRange
from trainguard.core.facts.setup import Table
from trainguard.inspection.batch import columns_in
from trainguard.inspection.source import caller, causes, describe
from trainguard.tracing.bounds import IndexBounds
from trainguard.tracing.column_limits import Limit
from trainguard.tracing.fused_labels import FusedLabelTrace
from trainguard.tracing.indices import IndexTrace, Lookup, inspect_index
from trainguard.tracing.mode import Trace
from trainguard.tracing.operators import OperatorTrace
from trainguard.tracing.origins import Origins
from trainguard.tracing.views import ViewTrace, is_view_error, untraced_view

_ABOUT_SIZES = re.compile(r"size|shape|index|length|range|bound|dimension", re.IGNORECASE)

Emit = Callable[[Any], bool]
"""Judges a fact immediately. It raises to stop the pass, or returns True to clamp a bad index before its kernel."""


class ForwardTrace:
    def __init__(
        self,
        bounds: IndexBounds,
        paths: Mapping[nn.Module, str],
        batch: Batch,
        candidates: list[IndexOutOfRange],
        emit: Emit,
        *,
        needs_values: bool = False,
        on_device: bool = False,
    ) -> None:
        """`on_device`: the run is on an accelerator, where a bad index raises too late to be explained."""
        self._on_device, self._origins = on_device, Origins()
        self._met: set[Limit] = set()
        self._bounds, self._paths, self._batch, self._emit = bounds, paths, batch, emit
        self._candidates = list(candidates)
        self._reported = self._clamps = self._saw_loss = False
        model = bounds.model
        self._tables = {t.path: t for t in (*model.other_tables, model.decoder_tokens, model.tokens) if t is not None}
        self._hooks = ExitStack()
        self.views = ViewTrace(paths)
        self._operators = OperatorTrace(paths, emit, needs_values=needs_values)
        labels = [candidate for candidate in candidates if candidate.kind == "label"]
        self._in_user_function: list[IndexOutOfRange] = []
        fused = [FusedLabelTrace(labels, self._report, self._in_user_function.append)] if labels else []
        indices = IndexTrace(self._handle, gathers=on_device or bool(candidates))
        self.mode = Trace(*fused, indices, self.views, self._operators, *([self._origins] if on_device else []))

    def follow(self, inputs: Any) -> None:
        """Register the inputs of the pass, which are the batch's tensors on any device."""
        if self._on_device:
            self._origins.follow(columns_in(inputs, self._batch))

    def start(self) -> None:
        self.mode.start()
        # A tensor-parallel embedding masks an id that no shard holds, and returns zeros for it.
        for module, path in self._paths.items():
            if path in self._tables and is_dtensor(module._parameters.get("weight")):
                self._hooks.push(module.register_forward_pre_hook(self._before_sharded_embedding, prepend=True))

    def stop(self) -> None:
        self.mode.stop()
        self._hooks.close()

    def _finish(self) -> None:
        if self.mode.bug is not None:
            raise self.mode.bug
        self._operators.check_declarations()

    def conclude(self, *, reached_loss: bool = True) -> None:
        """The pass succeeded, so any candidate that reached no embedding was remapped or never used."""
        self._finish()
        model = self._bounds.model
        for candidate in list(self._candidates):
            if candidate.kind == "label" and not self._saw_loss and model.vocabulary and self._bounds.library_pass:
                # A fused loss cannot be traced, but the label is certainly outside the language model's vocabulary.
                self._report(replace(candidate, proven=True))
            elif candidate.value > 0 and not self._saw_loss and any(candidate is it for it in self._in_user_function):
                self._report(replace(candidate, fused=True))  # A negative label may be its ignore index.
            elif candidate.kind == "label" and not (self._saw_loss or reached_loss):
                self._report(candidate)
        if not self._reported:
            self._bounds.met.learn(self._batch, self._met)
        if not (self._reported or self.mode.met_compiled_code):
            self._bounds.clear(self._candidates, saw_loss=self._saw_loss)

    def explain(self, error: BaseException) -> bool:
        """Emit the cause of the exception that ended the pass. False if only a `Crash` could be emitted."""
        self._finish()
        if view := self.views.fact_for(error):
            self._emit(view)
        elif self._reported or self._operators.misdeclared or is_out_of_memory(error):
            pass
        elif linear := self._operators.fact_for(error):
            self._emit(linear)
        elif is_view_error(error):
            self._emit(untraced_view(error))
        elif cause := next((each for each in self._candidates if self._explains(each, error)), None):
            self._report(replace(cause, proven=True))
        else:
            last, *earlier = map(describe, causes(error))
            self._emit(Crash(last, self._batch, tuple(earlier)))
            return False
        return True

    def _explains(self, candidate: IndexOutOfRange, error: BaseException) -> bool:
        if not _ABOUT_SIZES.search(describe(error)):
            return False
        if candidate.kind == "position":
            return self._bounds.is_too_long(candidate)
        return candidate.kind == "label" and bool(re.search(r"label|target|class", str(error), re.IGNORECASE))

    def _report(self, found: IndexOutOfRange) -> bool:
        """Only the first bad index of a pass is reported: others, such as the same id in the labels, are symptoms."""
        if not self._reported:
            self._reported = True
            self._clamps = self._emit(found)
        return self._clamps

    def _before_sharded_embedding(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        rows = self._tables[self._paths[module]].rows
        return (inspect_index(self._handle, "embedding", module, args[0], rows), *args[1:]) if args else args

    def _handle(self, lookup: Lookup) -> bool:
        keys = self._origins.of(lookup.index)
        if not self._is_along_sequence(lookup):
            self._met.update(Limit(key, lookup.lowest, lookup.limit, lookup.ignored) for key in keys)
        if (found := self._attribute(lookup)) is None:
            return False
        if found.kind != "position" and found.key not in keys:
            columns = (key for key in keys if (self._batch.array(key) == found.value).any())
            found = replace(found, key=next(columns, found.key))
        return self._report(found)

    def _is_along_sequence(self, lookup: Lookup) -> bool:
        """Whether the limit is the batch's sequence length, which says nothing about the next batch."""
        shapes = (column.shape for column in self._batch.columns.values() if column.integer and column.shape[1:])
        is_vocabulary = lookup.limit == self._bounds.model.vocabulary
        return lookup.operation == "gather" and not is_vocabulary and any(lookup.limit == s[-1] for s in shapes)

    def _attribute(self, lookup: Lookup) -> IndexOutOfRange | None:
        """Learn from the lookup. If the index is out of range, return the fact with the column that it came from."""
        bounds, batch, bad = self._bounds, self._batch, lookup.bad
        path = self._paths.get(lookup.module) if lookup.module is not None else None
        if lookup.operation == "loss":
            if not lookup.index.numel():
                return None
            key = self._column_with(int(lookup.index.max()) if bad is None else bad, "label")
            if key is not None and not self._saw_loss:
                self._saw_loss, bounds.classes = True, lookup.limit
            if bad is None:
                return None
            key = key or self._source(lookup.index.clone().numpy(force=True))
            return IndexOutOfRange("label", bad, lookup.limit, None, key, batch)
        if lookup.operation == "gather":
            return None if bad is None else self._gather_fault(lookup, bad, path)

        table = self._tables.get(path or "") or Table(path or "", lookup.limit)
        is_vocabulary = table in (bounds.model.tokens, bounds.model.decoder_tokens)
        index = lookup.index.clone().numpy(force=True)
        key = self._source(index)
        name = key and batch.unprefixed(key)
        if key is None and path is not None:
            bounds.tables |= dict.fromkeys(self._joined_sources(index), table)
        if key is not None and name != "position_ids" and path is not None:
            if table.rows <= bounds.tables.get(key, table).rows:
                bounds.tables[key] = table
            bounds.learn_role(table)
        elif not is_vocabulary and self._spans_sequence(index) and (first := _first_position(index)) is not None:
            bounds.learn_positions(table, first)
            return None if bad is None else self._too_many_positions(table, int(index.max()) + 1 - table.rows)
        elif index.size > 2 and index.shape[-1] > 2 and (is_vocabulary or _first_position(index) is None):
            bounds.learn_role(table)
        if bad is None:
            return None
        if name == "position_ids" and not is_vocabulary:
            return IndexOutOfRange("position", bad + (bad >= 0), table.rows, table.path, key, batch)
        for candidate in self._candidates if key is None else ():
            if (candidate.kind, candidate.value, candidate.location) == ("token type", bad, path):
                return replace(candidate, proven=True)
        kind: IndexKind = "token type" if name == "token_type_ids" else "token"
        return IndexOutOfRange(kind, bad, lookup.limit, path, key or self._column_with(bad, "ids", "label"), batch)

    def _gather_fault(self, lookup: Lookup, bad: int, path: str | None) -> IndexOutOfRange | None:
        for candidate in self._candidates:
            if candidate.kind != "position" and (candidate.value, candidate.limit) == (bad, lookup.limit):
                return replace(candidate, proven=True)
            if candidate.kind == "position" and self._bounds.is_too_long(candidate):
                return replace(candidate, proven=True)
            if candidate.kind == "position" and lookup.limit == self._bounds.model.max_positions:
                return replace(candidate, limit=lookup.limit, location=path, proven=True)
        if not self._on_device:
            return None
        return IndexOutOfRange("label", bad, lookup.limit, None, None, self._batch, gathered_at=caller() or "")

    def _too_many_positions(self, table: Table, excess: int) -> IndexOutOfRange:
        max_tokens = self._bounds.positions[1] if self._bounds.positions else table.rows
        key = next((s.key for s in self._candidates if s.kind == "position"), None)
        return IndexOutOfRange("position", max_tokens + excess, max_tokens, table.path, key, self._batch)

    def _spans_sequence(self, index: np.ndarray) -> bool:
        """Whether it has the batch's sequence length. Indices of patches and prompt tokens count up too, but do not."""
        lengths = {column.shape[-1] for column in self._batch.columns.values() if column.integer and column.shape[1:]}
        return index.ndim > 0 and any(
            length - index.shape[-1] + self._bounds.model.virtual_tokens in (0, 1) for length in lengths
        )

    def _source(self, index: np.ndarray) -> str | None:
        """The column that equals this index. A constant index could be any column, so it is not matched."""
        for key, column in self._batch.columns.items():
            if column.high is None or key.endswith(("labels", "label")) or np.prod(column.shape) != index.size:
                continue
            is_distinctive = (
                self._batch.unprefixed(key) == "token_type_ids" or is_ids_key(key) or (index.size and np.ptp(index))
            )
            if is_distinctive and np.array_equal(self._batch.array(key).ravel(), index.ravel()):
                return key
        return None

    def _joined_sources(self, index: np.ndarray) -> Iterator[str]:
        """The id columns with no known embedding whose first row is in this index. A loss may join or split them."""
        for key, column in self._batch.columns.items() if index.ndim == 2 and index.size else ():
            if column.role == "ids" and column.high and len(column.shape) == 2 and self._bounds.allowed(key) is None:
                first = self._batch.array(key)[0, : index.shape[1]]
                if np.ptp(first) and (index[:, : len(first)] == first).all(axis=1).any():
                    yield key

    def _column_with(self, value: int, *words: str) -> str | None:
        """A column that holds the value, and has one of the words in its name. Earlier words are preferred."""
        columns = self._batch.columns
        keys = [key for word in words for key in columns if word in key and columns[key].high is not None]
        return next((key for key in keys if (self._batch.array(key) == value).any()), None)


def _first_position(index: np.ndarray) -> int | None:
    """The first value of an index that counts up along the sequence. None for any other index."""
    if index.ndim not in (1, 2) or index.shape[-1] < 2:
        return None
    if index.ndim == 2 and index.shape[0] == index.shape[1] and len(set(index.diagonal().tolist())) == 1:
        return None  # Distances between pairs of tokens.
    steps = np.diff(index)
    if not (steps == 1).any() or (steps > 1).any() or 2 * (steps == 1).sum() < np.count_nonzero(steps):
        return None
    return int(index[..., :-1][steps == 1].min())
