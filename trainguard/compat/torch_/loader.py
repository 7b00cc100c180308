"""Hooks in between a DataLoader and accelerate.

Needed while `DataLoader` offers no way to learn a batch's rows or to see it before accelerate moves it to the device
(torch 2.13, accelerate 1.16).
"""

import sys
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from accelerate import data_loader
from accelerate.data_loader import DataLoaderDispatcher, IterableDatasetShard
from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader
from torch.utils.data._utils import worker
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data.dataloader import _BaseDataLoaderIter, _DatasetKind

from trainguard.compat.ownership import user_method
from trainguard.compat.patcher import Patcher

__all__ = ["ExceptionWrapper", "pin_memory"]

CREATES_ITERATOR, NEXT_FROM_WORKERS = "_get_iterator", "_next_data"
_MAX_PARTS = 64


def loader_behind(iterator: Any) -> Any | None:
    """The prepared loader whose iteration has not begun. A resume builds one that no callback is given."""
    frame = getattr(iterator, "gi_frame", None)
    loader = frame.f_locals.get("self") if frame is not None else None
    return loader if base_loader(loader) is not None else None


def is_loader_iterator(iterator: Any) -> bool:
    return isinstance(iterator, _BaseDataLoaderIter)


def base_loader(loader: Any) -> DataLoader | None:
    """The DataLoader that does the work. Setting anything on a prepared loader itself has no effect."""
    base = vars(loader).get("base_dataloader", loader) if isinstance(loader, DataLoader) else None
    return base if hasattr(base, CREATES_ITERATOR) else None


def before_device(loader: Any) -> Any:
    """The loader without the layers that only move its batches to a device. On XLA there are two."""
    if type(loader) is getattr(data_loader, "MpDeviceLoaderWrapper", None):
        loader = loader._loader
    return base_loader(loader) if is_transparent(loader) else loader


def dispatch_width(loader: Any) -> int | None:
    """How many collated batches rank 0 joins and hands out at once; None if each rank loads its own."""
    if not issubclass(type(loader), DataLoaderDispatcher):
        return None
    return 1 if loader.split_batches or getattr(loader, "submesh_tp", None) else int(loader.state.num_processes)


def skipped_batches(loader: Any) -> int:
    """How many batches a resumed loader builds and throws away."""
    return int(vars(loader).get("skip_batches", 0))


def loaders_in(source: Any, depth: int = 3) -> Iterator[DataLoader]:
    """The DataLoaders that do the work for a loader, or for an object that keeps loaders in its attributes."""
    if (base := base_loader(source)) is not None:
        yield base
    elif depth and (type(source) in (list, tuple, dict) or hasattr(type(source), "__iter__")):
        parts = source if type(source) in (list, tuple, dict) else getattr(source, "__dict__", {})
        for part in islice(parts.values() if isinstance(parts, dict) else parts, _MAX_PARTS):
            yield from loaders_in(part, depth - 1)


def is_transparent(loader: Any) -> bool:
    """Whether the loader is known to hand on every collated batch, in order and unchanged."""
    if (base := base_loader(loader)) is None or user_method(base, "__iter__", CREATES_ITERATOR):
        return False
    return user_method(loader, "__iter__", "_fetch_batches") is None


def persistent_iterator(base: DataLoader) -> Any | None:
    """The iterator, with its live workers, that the next epoch will reuse."""
    return base._iterator if base.persistent_workers and base.num_workers else None


def wrap_fetcher(iterator: Any, wrap: Callable[[Any], Any]) -> None:
    """For a loader without workers. A fetcher reads a batch's rows and collates them."""
    if "_dataset_fetcher" in getattr(iterator, "__dict__", {}):
        iterator._dataset_fetcher = wrap(iterator._dataset_fetcher)


def wrap_worker_fetchers(wrap: Callable[[Any], Any]) -> None:
    """In a worker, from its `worker_init_fn`: each fetcher that the worker's loop goes on to create."""
    loop = sys._getframe(1)
    while loop.f_back is not None and loop.f_code.co_name != "_worker_loop":
        loop = loop.f_back

    def create(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        fetcher = original(*args, **kwargs)
        return wrap(fetcher) if sys._getframe(2) is loop else fetcher  # A dataset may run loaders of its own.

    Patcher().wrap(_DatasetKind, "create_fetcher", create)


def new_fetcher(dataset: Any, collate: Callable[[Any], Any]) -> Any:
    """The fetcher that a loader would use for an indexed dataset."""
    return _DatasetKind.create_fetcher(_DatasetKind.Map, dataset, True, collate, False)


def simulate_worker(dataset: Any, workers: int) -> None:
    """Permanent, for a forked child: `get_worker_info` answers as it does in a loader's first worker."""
    worker._worker_info = worker.WorkerInfo(id=0, num_workers=workers, seed=0, dataset=dataset)


def unsharded(dataset: Any) -> Any:
    """The iterable dataset before accelerate split it among the ranks."""
    return dataset.dataset if isinstance(dataset, IterableDatasetShard) else dataset


def wrap_iterator_creation(patcher: Patcher, base: DataLoader, around: Callable[..., Any]) -> None:
    patcher.wrap(base, CREATES_ITERATOR, around)


def replace_next_from_workers(iterator: Any, receive: Callable[[], Any]) -> None:
    setattr(iterator, NEXT_FROM_WORKERS, receive)


def replace_worker_init(patcher: Patcher, base: DataLoader, init: Callable[[int], None]) -> None:
    patcher.set(base, "worker_init_fn", init)


def is_tapped(base: DataLoader) -> bool:
    """Whether `wrap_iterator_creation` is in effect."""
    return CREATES_ITERATOR in vars(base)


def wrap_iteration(patcher: Patcher, around: Callable[..., Any]) -> None:
    """Of all loaders."""
    patcher.wrap(DataLoader, "__iter__", around)


def wrap_next(patcher: Patcher, around: Callable[..., Any]) -> None:
    """Of all loaders' iterators."""
    patcher.wrap(_BaseDataLoaderIter, "__next__", around)
