"""Wraps a DataLoader's fetcher, in the training process or in a worker.

The wrapper is outside all user code, so the dataset, the sampler, the collator and a patched fetcher cannot see it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from trainguard.batches.collate import CollatedBatch, Collation
from trainguard.compat.torch_ import loader as compat


class GuardedFetcher:
    """`deliver` gets each `CollatedBatch`, and what it returns or raises is the outcome of `fetch`."""

    def __init__(self, fetcher: Any, deliver: Callable[[CollatedBatch], Any], *, first_pass: bool = True) -> None:
        collation = Collation(fetcher.collate_fn, fetcher.dataset, first_pass=first_pass)
        indexed = fetcher.auto_collation and not isinstance(fetcher.dataset, IterableDataset)

        def fetch_with(collate: Callable[[Any], Any], indices: Any) -> Any:
            original, fetcher.collate_fn = fetcher.collate_fn, collate
            try:
                return fetcher.fetch(indices)
            finally:
                fetcher.collate_fn = original

        vars(self).update(_fetcher=fetcher, fetch=lambda at: deliver(collation.build(fetch_with, at, indexed=indexed)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetcher, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._fetcher, name, value)


@dataclass
class FromWorker:
    """A `CollatedBatch` on its way from a worker. An exception is wrapped as the loader would wrap it."""

    collated: CollatedBatch
    failure: Any = None

    def pin_memory(self) -> "FromWorker":
        self.collated.inputs = compat.pin_memory(self.collated.inputs)
        return self

    def unpack(self) -> CollatedBatch:
        try:
            if self.failure is not None:
                self.failure.reraise()
        except Exception as error:
            self.collated.error = error
        return self.collated


@dataclass
class WorkerSetup:
    """Replaces a loader's `worker_init_fn`."""

    original: Callable[[int], Any] | None
    first_pass: bool

    def __call__(self, worker: int) -> None:
        if self.original is not None:
            self.original(worker)
        compat.wrap_worker_fetchers(self._guard)

    def _guard(self, fetcher: Any) -> GuardedFetcher:
        first_pass, self.first_pass = self.first_pass, False
        return GuardedFetcher(fetcher, _pack, first_pass=first_pass)


def _pack(collated: CollatedBatch) -> FromWorker:
    if (error := collated.error) is None:
        return FromWorker(collated)
    collated.error, where = None, f"in DataLoader worker process {getattr(get_worker_info(), 'id', 0)}"
    return FromWorker(collated, compat.ExceptionWrapper((type(error), error, error.__traceback__), where))
