"""Takes every row of a Trainer's data through its real collator, and the batches through the guard."""

from collections.abc import Callable, Iterator, Sized
from functools import partial
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset

from trainguard.compat.loader import unsharded
from trainguard.facts.batch import Batch, BuildFailure, EmptyData
from trainguard.facts.forward import Overrun
from trainguard.observe.source import describe, raised_at
from trainguard.runtime.collation import Collation, Request
from trainguard.runtime.feed import Delivery
from trainguard.runtime.guard import Guard

STREAM_ROWS = 10_000
"""How much of a stream is read unless `max_rows` says otherwise. It may be endless."""


def scan(trainer: Any, guard: Guard, max_rows: int | None) -> None:
    args = trainer.args
    for split, dataset, get_loader in _splits(trainer):
        guard.split = split
        size = args.per_device_train_batch_size if split == "train" else args.per_device_eval_batch_size
        if isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset) and len(dataset) == 0:
            guard.feed(EmptyData())
            continue
        try:
            loader = get_loader()
            batches = _batches(guard, unsharded(loader.dataset), loader, size, max_rows)
        except Exception as error:
            guard.feed(BuildFailure("data set", describe(error), raised_at(error, prefer_own=True)))
            continue
        for delivery in batches:
            with guard.contained("batch"):
                guard.examine(delivery)
    guard.split = None


def _splits(trainer: Any) -> Iterator[tuple[str, Any, Callable[[], Any]]]:
    if trainer.train_dataset is not None:
        yield "train", trainer.train_dataset, trainer.get_train_dataloader
    if isinstance(trainer.eval_dataset, dict):
        for name, dataset in trainer.eval_dataset.items():
            yield f"eval_{name}", dataset, partial(trainer.get_eval_dataloader, name)
    elif trainer.eval_dataset is not None:
        yield "eval", trainer.eval_dataset, trainer.get_eval_dataloader


def _batches(guard: Guard, dataset: Any, loader: Any, size: int, max_rows: int | None) -> Iterator[Delivery]:
    collation = Collation(loader.collate_fn, dataset)
    read = _streamed if isinstance(dataset, IterableDataset) else _indexed
    for source in read(guard, dataset, size, max_rows):
        parcel = collation(source)
        yield Delivery(parcel.batch, [parcel], parcel.error)


def _indexed(guard: Guard, dataset: Any, size: int, max_rows: int | None) -> Iterator[Request]:
    total = len(dataset) if max_rows is None else min(max_rows, len(dataset))
    if total < len(dataset):
        _note_partial(guard, f"{total:,} of {len(dataset):,}")
    for start in range(0, total, size):
        yield Request(dataset, list(range(start, min(start + size, total))))
    if total == len(dataset):
        _note_complete(guard)


def _streamed(guard: Guard, dataset: Any, size: int, max_rows: int | None) -> Iterator[list[Any]]:
    limit, count = STREAM_ROWS if max_rows is None else max_rows, 0
    try:
        stream = islice(dataset, limit)
        while rows := list(islice(stream, size)):
            count += len(rows)
            yield rows
    except Exception as error:
        guard.feed(BuildFailure("data set", describe(error), raised_at(error, prefer_own=True)))
        return
    if count == limit:
        _note_partial(guard, f"{count:,} streamed")
    elif count == 0:
        guard.feed(EmptyData())
    else:
        _note_complete(guard)


def _note_complete(guard: Guard) -> None:
    if guard.split == "train":
        guard.observers.send("data_end")


def _note_partial(guard: Guard, amount: str) -> None:
    guard.skip(f"only the first {amount} {guard.split} rows were read", Batch, Overrun)
