"""Catches out-of-range indices in forward passes whose inputs are not known in advance, as in generation."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from trainguard.core.facts.batch import Batch
from trainguard.core.facts.forward import IndexOutOfRange
from trainguard.tracing.bounds import IndexBounds
from trainguard.tracing.indices import IndexTrace, Lookup
from trainguard.tracing.mode import Trace


def may_overrun(bounds: IndexBounds, low: int, high: int, length: int) -> bool:
    """Whether rows of up to this length, with ids in this range, could overrun an embedding."""
    tokens, positions = bounds.model.tokens, bounds.positions
    has_bad_id = tokens is not None and (low < 0 or high >= tokens.rows)
    return has_bad_id or (positions is not None and length + bounds.model.virtual_tokens > positions[1])


def watching_embeddings(
    bounds: IndexBounds, batch: Batch, generated: int, emit: Callable[[IndexOutOfRange], None]
) -> AbstractContextManager[Trace]:
    """While it is active, each lookup syncs with the device. `generated` is how many tokens may follow the batch's.

    An embedding is recognized by its size, because the reference model has copies of the policy's embeddings.
    """

    def handle(lookup: Lookup) -> bool:
        tokens, (table, max_tokens) = bounds.model.tokens, bounds.positions or (None, 0)
        if lookup.bad is None or lookup.operation != "embedding":
            return False
        if tokens is not None and lookup.limit == tokens.rows:
            emit(IndexOutOfRange("token", lookup.bad, tokens.rows, tokens.path, "input_ids", batch))
        elif table is not None and lookup.limit == table.rows:
            needed = max_tokens + int(lookup.index.max()) + 1 - table.rows
            emit(IndexOutOfRange("position", needed, max_tokens, table.path, "input_ids", batch, generated=generated))
        return False

    return Trace(IndexTrace(handle, gathers=False))
