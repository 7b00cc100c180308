"""One pass over a loader, with each batch reunited with the parcel that it was built in.

Parcels are opened before accelerate sees a batch, so the batch carries nothing extra, and they wait in a queue until
the trainer takes that batch.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

from trainguard.batches.collate import CollatedBatch, Collation, Request
from trainguard.compat.torch_ import loader as compat
from trainguard.facts.batch import BuildFailure
from trainguard.inspection.source import describe, raised_at

_passed: WeakSet[Any] = WeakSet()
"""The loaders that have begun a pass. Short epochs would otherwise consist of opening batches."""


@dataclass(slots=True)
class Delivery:
    """A batch as the trainer gets it. One that could not be built has an `error` instead."""

    batch: Any
    parcels: list[CollatedBatch]
    error: BaseException | None = None
    regrouped: bool = False
    """Whether accelerate cut the batch out of the parcels, so that their measurements do not describe it."""

    def rows_of(self, rank: int, ranks: int) -> tuple[int, ...]:
        """On rank 0: the rows that accelerate handed to a rank. A short last batch is filled up with other rows."""
        rows = [row for parcel in self.parcels for row in parcel.rows]
        share = -(-len(rows) // ranks)
        return tuple(rows[rank * share : (rank + 1) * share])


class LoaderTap:
    """Create it before the loader's iteration begins, then call `take` in place of `next`."""

    def __init__(self, loader: Any | None) -> None:
        self._parcels: deque[CollatedBatch] = deque()
        self._base = base = compat.base_loader(loader)
        self._width, self._unwanted = None, 0
        if base is None:
            return
        self._width = compat.dispatch_width(loader)
        self._unwanted = compat.skipped_batches(loader) * (self._width or 1)
        reused = compat.persistent_iterator(base)
        if isinstance(reused, _Opener):
            reused.feed = self
        elif reused is None:
            compat.intercept_next_iterator(base, self._create_iterator)

    @property
    def dispatched(self) -> bool:
        return self._width is not None

    def take(self, iterator: Iterator[Any]) -> Delivery | None:
        """The next batch, or None at the end."""
        try:
            batch = next(iterator)
        except StopIteration:
            failed = [parcel for parcel in self._parcels if parcel.error is not None]
            self.close()
            return Delivery(None, failed, failed[0].error) if failed else None
        if self._width is None:
            return Delivery(batch, [self._parcels.popleft()] if self._parcels else [])
        parcels = [self._parcels.popleft() for _ in range(min(self._width, len(self._parcels)))]
        return Delivery(batch, parcels, next((p.error for p in parcels if p.error is not None), None), regrouped=True)

    def close(self) -> None:
        self._parcels.clear()
        if self._base is not None:
            compat.stop_intercepting(self._base)
            if isinstance(reused := compat.persistent_iterator(self._base), _Opener):
                reused.feed = None

    def receive(self, parcel: CollatedBatch) -> None:
        if self._unwanted and parcel.error is None:
            self._unwanted -= 1
        else:
            self._parcels.append(parcel)

    def _create_iterator(self, create: Callable[[], Any]) -> "_Opener":
        base = self._base
        assert base is not None
        dataset = _Deferred(base.dataset) if compat.fetches_by_index(base) else base.dataset
        collation = Collation(base.collate_fn, base.dataset, first_pass=base not in _passed)
        _passed.add(base)
        with compat.substituted(base, dataset=dataset, collate_fn=collation):
            return _Opener(create(), self)


class _Opener:
    """Stands in for a DataLoader's iterator."""

    def __init__(self, iterator: Any, feed: LoaderTap) -> None:
        self._iterator = iterator
        self.feed: LoaderTap | None = feed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)

    def __iter__(self) -> "_Opener":
        return self

    def __next__(self) -> Any:
        try:
            parcel: CollatedBatch = next(self._iterator)
        except StopIteration:
            raise
        except Exception as error:
            failure = BuildFailure("data set", describe(error), raised_at(error, prefer_own=True))
            parcel = CollatedBatch(facts=[failure], error=error)
        if self.feed is not None:
            self.feed.receive(parcel)
        if parcel.error is None:
            return parcel.batch
        # accelerate reads a batch ahead, so raising here would blame the step before, and on this rank alone.
        # The stream ends instead, and the feed delivers the failure in the batch's place.
        raise StopIteration if self.feed is not None else parcel.error


class _Deferred:
    """Stands in for a data set, and leaves the reading to `Collation`, which so learns the rows."""

    def __init__(self, dataset: Any) -> None:
        vars(self)["_dataset"] = dataset

    def __getitems__(self, indices: list[Any]) -> Request:
        return Request(self._dataset, indices)

    # `worker_init_fn` may use the worker's data set in any way.
    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)

    def __getitem__(self, index: Any) -> Any:
        return self._dataset[index]

    def __len__(self) -> int:
        return len(self._dataset)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._dataset)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _Deferred, (self._dataset,)
