"""Builds one batch under guard, wherever the loader builds it, and packs what was seen for the trip to the trainer.

Nothing here raises for a fault. Collation runs steps ahead of training and often in another process, so the decision
is taken when the batch is consumed.
"""

import pickle
import sys
import threading
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Literal

from torch.utils.data import get_worker_info

from trainguard.batches import repair, rows_vs_batch
from trainguard.batches import rows as row_tools
from trainguard.compat.torch_.tensors import pin_memory
from trainguard.compat.transformers_.columns import kept_by
from trainguard.engine.errors import internal_error
from trainguard.facts.batch import BuildFailure, Column, RowWrite
from trainguard.inspection.batch import measure, tensors_of
from trainguard.inspection.randomness import RandomState, randomness_kept
from trainguard.inspection.source import defined_at, describe, raised_at
from trainguard.tracing.writes import WriteLog, overlap

OPENING_BATCHES = 8
"""How many batches are compared with their rows. What a collator or a worker loses, it loses from the start."""

_local = threading.local()


def is_collating() -> bool:
    return bool(getattr(_local, "collating", False))


@dataclass(slots=True)
class CollatedBatch:
    batch: Any = None
    rows: tuple[int, ...] = ()
    offsets: tuple[int, ...] = ()
    columns: dict[str, Column] | None = None
    facts: list[Any] = field(default_factory=list)
    error: BaseException | None = None

    def pin_memory(self) -> "CollatedBatch":
        self.batch = pin_memory(self.batch)
        return self


@dataclass(slots=True)
class Request:
    """Rows that are yet to be read."""

    dataset: Any
    indices: Sequence[Any]

    def read(self) -> Any:
        if read_many := getattr(self.dataset, "__getitems__", None):
            return read_many(self.indices)
        return [self.dataset[index] for index in self.indices]


class Collation:
    """A collate function that returns a `CollatedBatch`. It takes rows, or a `Request` for them."""

    def __init__(self, collate: Callable[[Any], Any], dataset: Any = None, *, first_pass: bool = True) -> None:
        self._collate, self._dataset = collate, dataset
        self._fresh_rows = _builds_rows_afresh(dataset)
        # Following writes is slow, so it is done on the first batch, and afterwards only for a collator at fault.
        self._trace_writes = True
        # Saving the random state costs as much as all the checks, so it is done only for a collator that draws from it.
        self._draws = False
        self._replay_helps = True
        self._built, self._opening = 0, OPENING_BATCHES if first_pass else 0
        self._harmless: set[tuple[Any, bool]] = set()
        self._harmful: set[tuple[Any, bool]] = set()

    def __call__(self, source: Any) -> CollatedBatch:
        request = source if type(source) is Request else None
        parcel = CollatedBatch(rows=_row_numbers(request.indices) if request else ())
        log = WriteLog() if self._trace_writes else None
        state = RandomState() if self._trace_writes or self._draws else None
        stage: Literal["data set", "collator"] = "data set"
        rows = None
        self._built += 1
        opening = self._built <= self._opening
        _local.collating = True
        try:
            with log or nullcontext():
                rows = request.read() if request else source
                stage = "collator"
                if opening and request is None and self._dataset is not None:
                    parcel.facts += rows_vs_batch.worker_batch(rows, self._built - 1)
                handout = None if self._fresh_rows or type(rows) is not list else row_tools.Handout(rows)
                parcel.batch = self._collate(handout.copies if handout else rows)
        except Exception as error:
            parcel.error = portable(error)
            parcel.facts.append(self._failure(stage, error, request, rows, parcel.rows))
        else:
            try:
                self._inspect(parcel, request, rows, log, state)
                if handout and (changes := handout.changes()):
                    self._report_changes(parcel, request, rows, changes)
                if opening and type(rows) is list and rows:
                    self._compare(parcel, rows)
            except Exception as error:
                parcel.facts.append(internal_error("batch", error))
        finally:
            _local.collating = False
        return parcel

    def _inspect(
        self, parcel: CollatedBatch, request: Request | None, rows: Any, log: WriteLog | None, state: RandomState | None
    ) -> None:
        self._draws = self._draws or (state is not None and state.has_moved())
        tensors = tensors_of(parcel.batch)
        parcel.columns = columns = measure(tensors)
        ids = columns.get("input_ids")
        if ids and len(parcel.rows) > 1 and ids.shape[:1] == (1,):
            parcel.offsets = _row_offsets(rows, ids.shape[-1])
        pairs = repair.aliased_pairs(tensors) or repair.damaged_pairs(tensors, columns)
        self._trace_writes = bool(log and any(overlap(w.target, t) for w in log.masking for t in _ids(tensors)))
        if not pairs or not isinstance(parcel.batch, MutableMapping):
            return

        def replay(second_log: WriteLog) -> Any:
            with randomness_kept(devices=False), second_log:
                if state is not None:
                    state.restore()
                again = request.read() if request else rows
                try:
                    return self._collate(row_tools.copy_rows(again, second_log.new_list))
                except Exception:
                    return None

        for labels_key, inputs_key in pairs:
            if labels_key not in parcel.batch or inputs_key not in parcel.batch:
                continue
            outcome = repair.repair(parcel.batch, labels_key, inputs_key, log, replay if self._replay_helps else None)
            if outcome is None:
                self._replay_helps = False
                continue
            self._trace_writes = True
            parcel.facts.append(repair.alias_fact(labels_key, inputs_key, outcome, self._location, parcel.rows))
        parcel.columns = measure(tensors_of(parcel.batch))

    def _compare(self, parcel: CollatedBatch, rows: list[Any]) -> None:
        kept = kept_by(self._collate)
        if self._built == 1:
            parcel.facts += rows_vs_batch.dropped_columns(rows[0], kept, parcel.batch)
        parcel.facts += rows_vs_batch.ignored_masks(rows, tensors_of(parcel.batch), kept, parcel.rows, self._location)

    def _report_changes(
        self, parcel: CollatedBatch, request: Request | None, rows: Any, changes: list[tuple[int, Any | None, bool]]
    ) -> None:
        known = {change[1:] for change in changes}
        if known <= self._harmless:
            return
        if request is None and self._dataset is None:
            lasting = [change for change in changes if row_tools.held_elsewhere(rows, *change)]
        elif request is None:
            place, key, inside = changes[0]
            value = rows[place][key] if inside and key is not None else rows[place]
            lasting = changes if known <= self._harmful or row_tools.held_by(self._dataset, value) else []
        else:
            with randomness_kept(devices=False):
                again = request.read()
            lasting = [change for change in changes if _reaches_data(rows[change[0]], again[change[0]], *change[1:])]
        if lasting:
            self._harmful |= known
            column = lasting[0][1]
            changed = tuple(parcel.rows[place] for place, _, _ in lasting) if parcel.rows else ()
            parcel.facts.append(RowWrite(None if column is None else str(column), self._location, changed))
        else:
            self._harmless |= known

    def _failure(
        self,
        stage: Literal["data set", "collator"],
        error: Exception,
        request: Request | None,
        rows: Any,
        numbers: tuple[int, ...],
    ) -> BuildFailure:
        fault = None
        try:
            with randomness_kept(devices=False):
                if stage == "data set" and request is not None:
                    places = _failing(lambda index: Request(request.dataset, [index]).read(), request.indices)
                elif type(rows) is not list:
                    places = []
                else:
                    rows = request.read() if request else rows
                    fault, places = row_tools.column_fault(rows, str(error)) or (None, [])
                    places = places or _failing(lambda row: self._collate([row_tools.copy_rows(row)]), rows)
        except Exception:
            places = []
        at_fault = tuple(numbers[place] for place in places) if numbers and places else numbers
        return BuildFailure(stage, describe(error), raised_at(error, prefer_own=True), at_fault, fault)

    @property
    def _location(self) -> str | None:
        # Trainer wraps the collator in one that removes unused columns.
        collate = getattr(self._collate, "__dict__", {}).get("data_collator", self._collate)
        return defined_at(collate)


def portable(error: BaseException) -> BaseException:
    """The exception, or where it would not survive the trip from a worker, a stand-in with its message."""
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return error if get_worker_info() is None else RuntimeError(describe(error))
    return error


def _ids(tensors: Mapping[str, Any]) -> list[Any]:
    return [tensor for key, tensor in tensors.items() if key.endswith("input_ids") and not tensor.is_floating_point()]


def _failing(attempt: Callable[[Any], Any], items: Sequence[Any]) -> list[int]:
    places = []
    for place, item in enumerate(items):
        try:
            attempt(item)
        except Exception:
            places.append(place)
    return places


def _reaches_data(row: Any, again: Any, key: Any | None, inside: bool) -> bool:
    if row is again or not inside:
        return row is again
    return row_tools.shares_state(*((row, again) if key is None else (row[key], again[key])))


def _builds_rows_afresh(dataset: Any) -> bool:
    datasets = sys.modules.get("datasets")
    return datasets is not None and type(dataset) is datasets.Dataset and dataset.format["type"] != "custom"


def _row_numbers(indices: Sequence[Any]) -> tuple[int, ...]:
    try:
        return tuple(map(int, indices))
    except (TypeError, ValueError):
        return ()


def _row_offsets(rows: Any, total: int) -> tuple[int, ...]:
    """Where each row starts in a batch that joins them all into one."""
    if not all(isinstance(row, Mapping) and "input_ids" in row for row in rows):
        return ()
    offsets = (0, *accumulate(len(row["input_ids"]) for row in rows))
    return offsets[:-1] if offsets[-1] <= total else ()
