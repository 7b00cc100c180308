"""Stops an index at its table in passes that no batch foretells, such as those of generation."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from trainguard.core.facts.batch import Batch
from trainguard.core.facts.forward import IndexOutOfRange
from trainguard.tracing.bounds import IndexBounds
from trainguard.tracing.indices import IndexTrace, Lookup
from trainguard.tracing.mode import Trace


def may_overrun(bounds: IndexBounds, low: int, high: int, length: int) -> bool:
    """For rows of up to this length with ids in this range."""
    tokens, positions = bounds.model.tokens, bounds.positions
    has_bad_id = tokens is not None and (low < 0 or high >= tokens.rows)
    return has_bad_id or (positions is not None and length + bounds.model.virtual_tokens > positions[1])


def watching_tables(
    bounds: IndexBounds, batch: Batch, generated: int, emit: Callable[[IndexOutOfRange], None]
) -> AbstractContextManager[Trace]:
    """Each lookup reads from the device meanwhile. `generated` is how many tokens may follow those of the batch.

    A table is known by its size, as the reference model has copies of the policy's.
    """

    def handle(lookup: Lookup) -> bool:
        tokens, (table, room) = bounds.model.tokens, bounds.positions or (None, 0)
        if lookup.bad is None or lookup.operation != "embedding":
            return False
        if tokens is not None and lookup.limit == tokens.rows:
            emit(IndexOutOfRange("token", lookup.bad, tokens.rows, tokens.path, "input_ids", batch))
        elif table is not None and lookup.limit == table.rows:
            needed = room + int(lookup.index.max()) + 1 - table.rows
            emit(IndexOutOfRange("position", needed, room, table.path, "input_ids", batch, generated=generated))
        return False

    return Trace(IndexTrace(handle, gathers=False))
