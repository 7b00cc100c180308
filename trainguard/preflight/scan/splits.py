"""Goes through a Trainer's splits, and compares those that are held out with the training data."""

from collections.abc import Callable, Iterator, Sized
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset

from trainguard.compat.ownership import user_method
from trainguard.facts.batch import EmptyData
from trainguard.facts.data import Overlap
from trainguard.findings import summarise
from trainguard.isolation.dry_run import Unavailable
from trainguard.monitors.samples import length_limit
from trainguard.preflight.scan.overlap import find_overlap
from trainguard.preflight.scan.reader import SplitReader, read_failure
from trainguard.runtime.guard import Guard


def scan(trainer: Any, guard: Guard, max_rows: int | None) -> None:
    reporter, train = guard.reporter, None
    reporter.not_applicable("the job has no evaluation data", Overlap)
    for split, dataset, get_loader in _splits(trainer):
        reporter.split = split
        if isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset) and len(dataset) == 0:
            reporter.emit(EmptyData())
            continue
        try:
            loader = get_loader()
        except Exception as error:
            reporter.emit(read_failure(error))
            continue
        with reporter.catch_internal("batch"):
            reader = SplitReader(guard, loader)
            summarise(reporter.report, split, reader.read(max_rows, length_limit(trainer.args)))
            dataset = dataset if reader.dataset is None else reader.dataset
        if split == "train":
            train = dataset
        elif train is not None and reporter.wants(Overlap):
            with reporter.catch_internal(Overlap):
                _compare(guard, train, dataset, max_rows)
    reporter.split = None


def _splits(trainer: Any) -> Iterator[tuple[str, Any, Callable[[], Any]]]:
    if trainer.train_dataset is not None or user_method(trainer, "get_train_dataloader"):
        yield "train", trainer.train_dataset, trainer.get_train_dataloader
    if isinstance(trainer.eval_dataset, dict):
        for name, dataset in trainer.eval_dataset.items():
            yield f"eval_{name}", dataset, partial(trainer.get_eval_dataloader, name)
    elif trainer.eval_dataset is not None:
        yield "eval", trainer.eval_dataset, trainer.get_eval_dataloader


def _compare(guard: Guard, train: Any, held_out: Any, max_rows: int | None) -> None:
    try:
        guard.reporter.emit(find_overlap(train, held_out, max_rows))
    except Unavailable as reason:
        guard.reporter.skip(str(reason), Overlap)
