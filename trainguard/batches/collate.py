"""Watches the building of one batch, in the main process or a worker, and records facts for the trainer.

Nothing here raises for a fault. Collation runs several steps ahead of training, often in another process, so the facts
are judged when the batch is consumed.
"""

import inspect
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import suppress
from itertools import accumulate
from math import inf
from operator import index
from traceback import walk_stack
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from trainguard.batches import repair, rows_vs_batch
from trainguard.batches import rows as row_tools
from trainguard.batches.failures import column_fault, failing_alone
from trainguard.checks.batch.facts import Alias, BuildFailure, RowWrite
from trainguard.compat.datasets_ import is_plain_arrow
from trainguard.compat.transformers_.trainer import kept_by
from trainguard.core.facts.batch import Batch
from trainguard.core.facts.forward import IndexOutOfRange
from trainguard.core.findings import MAX_ROWS
from trainguard.engine.errors import InternalError, internal_error
from trainguard.inspection.batch import batch_facts
from trainguard.inspection.randomness import RandomState, randomness_kept
from trainguard.inspection.source import defined_at, describe, raised_at
from trainguard.isolation import confinement
from trainguard.isolation.dry_run import DryRun, Unavailable, is_isolated, user_code
from trainguard.tracing.mode import Trace
from trainguard.tracing.writes import WriteLog, overlap

COMPARED_BATCHES = 8
"""How many batches are compared with their rows. A collator or worker that drops data does so from the start."""
DIAGNOSED_FAILURES = MAX_ROWS
"""A loader may skip failing batches on purpose, and each diagnosis takes a dry run. A finding lists no more rows."""

_INDICES = (list, tuple, range, np.ndarray, torch.Tensor)


def is_collating() -> bool:
    """Whether this is called from a guarded collator. It reads the stack, which costs other batches nothing."""
    builds = (frame for frame, _ in walk_stack(inspect.currentframe()) if frame.f_code is Collation.build.__code__)
    return next((frame.f_locals["self"].collate is not None for frame in builds), False)


class CollatedBatch:
    """A batch and what was seen while it was built. One that could not be built has an `error` instead."""

    inputs: Any = None
    batch: Batch | None = None
    """None until it is measured."""
    facts: tuple[Any, ...] = ()
    error: BaseException | None = None
    shared_rows: tuple[int, ...] | None = None
    """If rank 0 loads the data for all ranks: the rows that it distributes. Empty on the other ranks."""
    saw_rows = False
    """Whether the collator's call was watched."""
    candidates: list[IndexOutOfRange] | None = None
    """Set once it is checked, if its real pass is to be traced: the indices that look out of range."""

    def rows_of(self, rank: int, ranks: int) -> tuple[int, ...]:
        """The rows that accelerate handed to a rank. A short last batch is filled up with other rows."""
        rows = self.shared_rows or ()
        share = -(-len(rows) // ranks)
        return rows[rank * share : (rank + 1) * share]


class CollatorCall:
    """Replaces the collator for one batch. It takes a snapshot of the rows, and passes them on unchanged."""

    _collation: "Collation"
    noted: tuple[Any, row_tools.FlatRows | None, row_tools.RowSnapshot | None, RandomState | None] | None = None

    def __call__(self, rows: Any, *args: Any, **kwargs: Any) -> Any:
        collation, flat, snapshot = self._collation, None, None
        tracing, copied = collation.trace_writes, collation.copied_bytes
        if collation.flat and not tracing and type(rows) is list:
            flat = row_tools.FlatRows(rows)
            collation.flat = flat.fits
        if (tracing or (copied is not None and not collation.flat)) and type(rows) is list:
            limit = max(copied or 0, row_tools.FIRST_COPIED_BYTES if tracing else 0)
            snapshot = row_tools.RowSnapshot(rows, collation.columns, limit)
        self.noted = rows, flat, snapshot, RandomState() if tracing or collation.draws else None
        return collation.collate(rows, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._collation.collate, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._collation.collate)


class Collation:
    """Guards one collator for one pass. Without a collator, it checks the batches of an opaque loader."""

    def __init__(self, collate: Any, dataset: Any = None, *, first_pass: bool = True) -> None:
        self.collate, self.columns, self._dataset = collate, kept_by(collate), dataset
        self.copied_bytes = None if is_plain_arrow(dataset) else float(row_tools.ALWAYS_COPIED_BYTES)
        self.flat = self.copied_bytes is not None
        """Whether the cheaper snapshot is enough: the rows fit it, and the collator has not changed them so far."""
        # Tracing writes is slow, so it is done on the first batch, and later only if the collator masks its inputs.
        self.trace_writes = True
        self._caught_masking = False
        # Saving the random state costs as much as all the checks, so it is done only for a collator that draws from it.
        self.draws = False
        self._replay_helps = True
        self._built, self._failures, self._compared = 0, 0, COMPARED_BATCHES if first_pass else 0
        self._is_persistent: dict[tuple[Any, int], bool] = {}
        """For each column and depth at which the collator has changed rows: whether the dataset keeps them."""

    def build(self, make: Callable[[Any, Any], Any], source: Any, *, indexed: bool = False) -> CollatedBatch:
        """`make(collate, source)` builds the batch. With `indexed`, the source is a list of row numbers."""
        collated, call, tracing, log = CollatedBatch(), CollatorCall(), self.trace_writes, None
        call._collation, self._built = self, self._built + 1
        try:
            if tracing:
                with Trace(log := WriteLog()):
                    collated.inputs = make(call, source)
            else:
                collated.inputs = make(call, source)
        except StopIteration:
            raise
        except Exception as error:
            collated.error = error
        try:
            rows, flat, snapshot, state = call.noted or (None,) * 4
            collated.saw_rows = call.noted is not None
            if flat is not None and flat.fits and (snapshot := flat.if_changed(self.columns)):
                call.noted, self.flat = (rows, None, snapshot, state), False
            try:  # A sampler may yield anything, such as a generator or a list of lists.
                numbers = tuple(map(index, source)) if indexed and isinstance(source, _INDICES) else ()
            except TypeError:
                numbers = ()
            if snapshot is not None and self.copied_bytes is not None and (changed := snapshot.changed()):
                self._restore_rows(collated, snapshot, changed, numbers)
            if collated.error is not None:
                collated.facts += (self._failure(collated.error, call, make, source if indexed else None, numbers),)
                return collated
            collated.batch = batch = batch_facts(collated.inputs, numbers)
            if len(numbers) > 1 and (ids := batch.columns.get("input_ids")) and ids.shape[:1] == (1,):
                batch.offsets = _row_offsets(rows, ids.shape[-1])
            if log is not None:
                self.draws = self.draws or (state is not None and state.has_moved())
                tokens = [batch.values[key] for key, c in batch.columns.items() if c.role == "ids" and c.integer]
                self.trace_writes = any(overlap(write.target, ids) for write in log.masking for ids in tokens)
            if (pairs := repair.suspect_pairs(batch)) and isinstance(collated.inputs, MutableMapping):
                self._repair(collated, pairs, log, self._replay(call, make, source if indexed else None))
            if self._built <= self._compared and type(rows) is list and rows:
                self._compare(collated, rows, indexed=indexed)
        except Exception as error:
            collated.facts += (internal_error("batch", error),)
        return collated

    def _restore_rows(
        self, collated: CollatedBatch, snapshot: row_tools.RowSnapshot, changed: list[Any], numbers: tuple[int, ...]
    ) -> None:
        streamed = isinstance(self._dataset, IterableDataset)
        for entry in changed:
            if (
                kind := (entry.key, entry.depth)
            ) not in self._is_persistent:  # The first value decides for its whole column.
                if (kept := snapshot.is_kept(entry, self._dataset, streamed=streamed)) is not None:
                    self._is_persistent[kind] = kept
                elif entry.place < len(numbers):
                    self._is_persistent[kind] = row_tools.is_read_again(
                        entry.value, self._dataset, numbers[entry.place]
                    )
        if persistent := [entry for entry in changed if self._is_persistent.get((entry.key, entry.depth))]:
            column, self.copied_bytes = row_tools.column_of(persistent[0]), inf
            collated.inputs = row_tools.detached(collated.inputs)
            restored = all([row_tools.restore(entry) for entry in persistent])  # noqa: C419
            rows = tuple(numbers[entry.place] for entry in persistent if entry.place < len(numbers))
            collated.facts += (RowWrite(None if column is None else str(column), self._location, rows, restored),)

    def _repair(
        self, collated: CollatedBatch, pairs: list[tuple[str, str]], log: WriteLog | None, replay: repair.Replay | None
    ) -> None:
        inputs, before = collated.inputs, collated.batch
        assert before is not None
        for labels_key, inputs_key in pairs:
            if labels_key not in inputs or inputs_key not in inputs:
                continue
            if (outcome := repair.repair(inputs, labels_key, inputs_key, log, replay)) is None:
                self._replay_helps = False
                continue
            self.trace_writes = True
            self._caught_masking |= outcome[0] == "repaired"
            rows = () if outcome[0] == "intact" else before.rows
            collated.facts += (Alias(labels_key, inputs_key, outcome[0], outcome[1] or self._location, rows),)
        collated.batch = batch_facts(inputs, before.rows, before.offsets)

    def _replay(self, call: CollatorCall, make: Callable[[Any, Any], Any], indices: Any) -> repair.Replay | None:
        """It uses a dry run, unless the collator is known to mask its inputs and so needs a replay for every batch."""
        if call.noted is None or not self._replay_helps:
            return None
        rows, _, snapshot, state = call.noted

        def again(summarise: Callable[[Any, WriteLog], Any]) -> Any:
            log = WriteLog(suppress=True)

            def collate(fresh: Any) -> Any:
                noted = snapshot or row_tools.RowSnapshot(fresh, None, 0)
                copies = [noted.original(row, log.new_list) for row in fresh]
                if state is not None:
                    state.restore()
                with Trace(log):
                    return self.collate(copies)

            with user_code():
                clean = make(collate, indices) if snapshot is None and indices is not None else collate(rows)
            return summarise(clean, log)

        def replay(summarise: Callable[[Any, WriteLog], Any]) -> Any:
            with suppress(Unavailable), randomness_kept(devices=False):
                return again(summarise) if self._caught_masking and snapshot else DryRun().run(lambda: again(summarise))
            return None

        return replay

    def _compare(self, collated: CollatedBatch, rows: list[Any], *, indexed: bool) -> None:
        kept, batch = self.columns, collated.batch
        assert batch is not None
        if not indexed and self._dataset is not None:
            collated.facts += tuple(rows_vs_batch.worker_batch(rows, self._built - 1))
        if self._built == 1:
            collated.facts += tuple(rows_vs_batch.dropped_columns(rows[0], kept, collated.inputs))
        collated.facts += tuple(rows_vs_batch.ignored_masks(rows, batch.values, kept, batch.rows, self._location))

    def _failure(
        self,
        error: BaseException,
        call: CollatorCall,
        make: Callable[[Any, Any], Any],
        indices: Any,
        numbers: tuple[int, ...],
    ) -> BuildFailure | InternalError:
        if is_isolated() and confinement.may_have_caused(error):
            return InternalError("batch", f"the data cannot be read in a separate process ({describe(error)})")
        rows, _, snapshot, _ = call.noted or (None,) * 4
        rows = [snapshot.original(row) for row in rows] if snapshot is not None and rows else rows
        fault, places = (column_fault(rows, str(error)) if type(rows) is list else None) or (None, [])
        self._failures += 1
        if numbers and not places and self._failures <= DIAGNOSED_FAILURES:
            places = failing_alone(lambda index: make(self.collate, [index]), indices)
        at_fault = tuple(numbers[place] for place in places if place < len(numbers)) or numbers
        stage: Any = "data set" if call.noted is None else "collator"
        return BuildFailure(stage, describe(error), raised_at(error, prefer_user_code=True), at_fault, fault)

    @property
    def _location(self) -> str | None:
        # Trainer wraps the collator in one that removes unused columns.
        collate = getattr(self.collate, "__dict__", {}).get("data_collator", self.collate)
        return None if collate is None else defined_at(collate)


def _row_offsets(rows: Any, total: int) -> tuple[int, ...]:
    """Where each row starts in a batch that joins them all into one."""
    if type(rows) is not list or not all(isinstance(row, Mapping) and "input_ids" in row for row in rows):
        return ()
    offsets = (0, *accumulate(len(row["input_ids"]) for row in rows))
    return offsets[:-1] if offsets[-1] <= total else ()
