"""Getting between a DataLoader and accelerate.

Needed while `DataLoader` offers no way to learn a batch's rows or to see it before accelerate moves it to the device
(torch 2.13, accelerate 1.16).
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from accelerate.data_loader import DataLoaderDispatcher, IterableDatasetShard
from torch.utils.data import DataLoader, IterableDataset


def loader_behind(iterator: Any) -> Any | None:
    """The prepared loader whose iteration has not begun. A resume builds one that no callback is given."""
    frame = getattr(iterator, "gi_frame", None)
    loader = frame.f_locals.get("self") if frame is not None else None
    return loader if base_loader(loader) is not None else None


def base_loader(loader: Any) -> DataLoader | None:
    """The DataLoader that does the work. Setting anything on a prepared loader itself has no effect."""
    base = vars(loader).get("base_dataloader", loader) if isinstance(loader, DataLoader) else None
    return base if hasattr(base, "_get_iterator") else None


def dispatch_width(loader: Any) -> int | None:
    """How many collated batches rank 0 joins and hands out at once; None if each rank loads its own."""
    if not issubclass(type(loader), DataLoaderDispatcher):
        return None
    return 1 if loader.split_batches or getattr(loader, "submesh_tp", None) else int(loader.state.num_processes)


def skipped_batches(loader: Any) -> int:
    """How many batches a resumed loader builds and throws away."""
    return int(vars(loader).get("skip_batches", 0))


def fetches_by_index(base: DataLoader) -> bool:
    return not isinstance(base.dataset, IterableDataset) and base.batch_sampler is not None


def persistent_iterator(base: DataLoader) -> Any | None:
    """The iterator, with its live workers, that the next epoch will reuse."""
    return base._iterator if base.persistent_workers and base.num_workers else None


@contextmanager
def substituted(base: DataLoader, **attributes: Any) -> Iterator[None]:
    """An iterator keeps the data set and collator that it was created with, so they are swapped only meanwhile."""
    kept = {name: vars(base)[name] for name in attributes}
    vars(base).update(attributes)
    try:
        yield
    finally:
        vars(base).update(kept)


def intercept_next_iterator(base: DataLoader, wrap: Callable[[Callable[[], Any]], Any]) -> None:
    """Make the next `iter(base)`, and only that, return `wrap(function that creates the usual iterator)`."""

    def once() -> Any:
        stop_intercepting(base)
        return wrap(base._get_iterator)

    vars(base)["_get_iterator"] = once


def stop_intercepting(base: DataLoader) -> None:
    vars(base).pop("_get_iterator", None)


def unsharded(dataset: Any) -> Any:
    """The stream before accelerate gave each rank a part of it."""
    return dataset.dataset if isinstance(dataset, IterableDatasetShard) else dataset
