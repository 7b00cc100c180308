"""Takes a Trainer's data through its real collator, and the batches through the guard.

Large Arrow data sets of token ids are scanned column by column, and only a sample and the rows that stand out are
collated. Any other data is collated whole.
"""

import operator
from collections.abc import Callable, Iterator, Sized
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset
from tqdm.auto import tqdm

from trainguard.batches.collate import CollatedBatch, Collation
from trainguard.batches.fetcher import GuardedFetcher
from trainguard.compat.torch_.loader import new_fetcher, unsharded
from trainguard.facts.batch import Batch, BuildFailure, EmptyData
from trainguard.facts.data import LabelColumn, Overlap
from trainguard.facts.forward import IndexOutOfRange
from trainguard.facts.labels import Supervision
from trainguard.findings import summarise
from trainguard.inspection.source import describe, raised_at
from trainguard.monitors.samples import length_limit
from trainguard.preflight.scan.arrow import ArrowScan, scan_arrow, token_columns
from trainguard.preflight.scan.overlap import find_overlap
from trainguard.preflight.scan.summary import SplitStats
from trainguard.runtime.guard import Guard

STREAM_ROWS = 10_000
"""How much of a stream is read unless `max_rows` says otherwise. It may be endless."""
SAMPLE_ROWS, SAMPLE_TOKENS, SMALLEST_SAMPLE = 2048, 500_000, 64
"""How much of a scanned data set is collated. One that is no larger is collated whole."""


def scan(trainer: Any, guard: Guard, max_rows: int | None) -> None:
    args, train = trainer.args, None
    for split, dataset, get_loader in _splits(trainer):
        guard.reporter.split = split
        if isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset) and len(dataset) == 0:
            guard.reporter.emit(EmptyData())
            continue
        try:
            loader = get_loader()
        except Exception as error:
            guard.reporter.emit(_failure(error))
            continue
        size = args.per_device_train_batch_size if split == "train" else args.per_device_eval_batch_size
        reader = _Split(guard, unsharded(loader.dataset), loader.collate_fn, size)
        with guard.reporter.catch_internal("batch"):
            summarise(guard.reporter.report, split, reader.read(max_rows, length_limit(args)))
        if split == "train":
            train = reader.dataset
        elif train is not None and guard.reporter.wants(Overlap):
            _compare(guard, train, reader.dataset, max_rows)
    guard.reporter.split = None


class _Split:
    def __init__(self, guard: Guard, dataset: Any, collate: Callable[[Any], Any], size: int) -> None:
        self.dataset = dataset
        self._guard, self._reporter, self._size = guard, guard.reporter, size
        self._stats, self._is_train = SplitStats(), guard.reporter.split == "train"
        self._build: Callable[[Any], CollatedBatch]
        if isinstance(dataset, IterableDataset):
            self._build = partial(Collation(collate, dataset).build, operator.call)
        else:
            self._build = GuardedFetcher(new_fetcher(dataset, collate), lambda built: built).fetch

    def read(self, max_rows: int | None, limit: int | None) -> dict[str, Any]:
        if isinstance(self.dataset, IterableDataset):
            count = STREAM_ROWS if max_rows is None else max_rows
            self._examine("streaming", self._streamed(count), count)
            return self._stats.summary(None, limit)
        count, scanned = min(len(self.dataset), max_rows or len(self.dataset)), None
        whole = count == len(self.dataset)
        if not whole:
            self._note_partial(f"{count:,} of {len(self.dataset):,}")
        if token_columns(self.dataset):
            with self._progress("scanning", count) as bar:
                scanned = scan_arrow(self.dataset, count, self._guard.run.bounds.allowed, bar.update)
        if scanned is not None and (wanted := _sample_size(scanned)) < count:
            self._read_sample(scanned, count, wanted, whole=whole)
        else:
            self._collate(list(range(count)))
            if whole and self._is_train:
                self._guard.monitors.send_data_end()
        return self._stats.summary(scanned, limit)

    def _read_sample(self, scanned: ArrowScan, count: int, wanted: int, *, whole: bool) -> None:
        coverage = self._reporter.report.coverage
        rows, tokens = coverage.rows + count, coverage.tokens + scanned.tokens
        self._collate(np.random.default_rng(0).choice(count, wanted, replace=False).tolist())
        # Shortest and longest rows land in one batch, which shows a collator that does not pad.
        odd = sorted(scanned.odd.items(), key=lambda item: item[0][0] != "length")
        self._collate(list(dict.fromkeys(row for _, found in odd for row in found)), typical=False)
        coverage.rows, coverage.tokens = rows, tokens
        if self._is_train:
            if whole and (unlabelled := scanned.unlabelled) is not None:
                self._reporter.emit(LabelColumn(scanned.rows, unlabelled, tuple(sorted(scanned.unlabelled_rows))))
            reason = f"all rows were scanned, and the collator ran on {wanted:,} of them and on those that stand out"
            self._reporter.skip(reason, Supervision)

    def _collate(self, rows: list[int], *, typical: bool = True) -> None:
        batches = (rows[start : start + self._size] for start in range(0, len(rows), self._size))
        self._examine("collating", batches, len(rows), typical=typical)

    def _streamed(self, limit: int) -> Iterator[list[Any]]:
        """The stream's rows in batches. After the last, it reports how the stream ended."""
        count = 0
        try:
            stream = islice(self.dataset, limit)
            while rows := list(islice(stream, self._size)):
                count += len(rows)
                yield rows
        except Exception as error:
            self._reporter.emit(_failure(error))
            return
        if count == limit:
            self._note_partial(f"{count:,} streamed")
        elif count == 0:
            self._reporter.emit(EmptyData())
        elif self._is_train:
            self._guard.monitors.send_data_end()

    def _examine(self, verb: str, batches: Iterator[list[Any]], total: int, *, typical: bool = True) -> None:
        """A batch is a stream's rows, or the numbers of an indexed data set's."""
        with self._progress(verb, total) as bar:
            for rows in batches:
                size, collated = len(rows), self._build(rows)
                with self._reporter.catch_internal("batch"):
                    batch = self._guard.checker.check(collated)
                    if typical:
                        self._stats.add(batch, size)
                bar.update(size)

    def _progress(self, verb: str, total: int) -> Any:
        """Shown on a terminal only, and only once the work has taken a moment."""
        title = f"{verb} {self._reporter.split}"
        return tqdm(total=total, desc=title, unit=" rows", leave=False, delay=0.5, disable=None)

    def _note_partial(self, amount: str) -> None:
        self._reporter.skip(f"only the first {amount} {self._reporter.split} rows were read", Batch, IndexOutOfRange)


def _splits(trainer: Any) -> Iterator[tuple[str, Any, Callable[[], Any]]]:
    if trainer.train_dataset is not None:
        yield "train", trainer.train_dataset, trainer.get_train_dataloader
    if isinstance(trainer.eval_dataset, dict):
        for name, dataset in trainer.eval_dataset.items():
            yield f"eval_{name}", dataset, partial(trainer.get_eval_dataloader, name)
    elif trainer.eval_dataset is not None:
        yield "eval", trainer.eval_dataset, trainer.get_eval_dataloader


def _compare(guard: Guard, train: Any, held_out: Any, max_rows: int | None) -> None:
    try:
        overlap = find_overlap(train, held_out, max_rows)
    except Exception:  # A row that cannot be read has been reported.
        overlap = None
    if overlap is None:
        guard.reporter.skip("only indexed rows of token ids or text can be compared", Overlap)
    else:
        guard.reporter.emit(overlap)


def _sample_size(scanned: ArrowScan) -> int:
    return min(SAMPLE_ROWS, max(SMALLEST_SAMPLE, SAMPLE_TOKENS * scanned.rows // max(scanned.tokens, 1)))


def _failure(error: Exception) -> BuildFailure:
    return BuildFailure("data set", describe(error), raised_at(error, prefer_own=True))
