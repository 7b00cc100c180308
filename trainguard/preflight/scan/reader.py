"""Takes one split through its real sampler and collator, and the batches through the guard.

Large Arrow datasets of token ids are scanned column by column, and only a sample and the outlier rows are
collated. Any other data is collated whole.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset
from tqdm.auto import tqdm

from trainguard.batches.collate import CollatedBatch, Collation
from trainguard.batches.fetcher import GuardedFetcher
from trainguard.batches.loader_tap import LoaderTap
from trainguard.checks.batch.facts import BuildFailure, EmptyData
from trainguard.checks.data.facts import LabelColumn
from trainguard.compat.torch_.loader import before_device, is_transparent, new_fetcher, unsharded
from trainguard.compat.trl_preparation import WITH_PROMPTS
from trainguard.core.facts.batch import Batch
from trainguard.core.facts.forward import IndexOutOfRange
from trainguard.core.facts.supervision import Supervision
from trainguard.core.findings import summarise
from trainguard.inspection.arrow import ArrowScan, scan_arrow, token_columns
from trainguard.inspection.batch import batch_facts
from trainguard.inspection.source import describe, raised_at
from trainguard.isolation.dry_run import UserCodeError, user_code
from trainguard.preflight.scan.passes import PassCheck
from trainguard.preflight.scan.sampling import Sampling, flat
from trainguard.preflight.scan.summary import SplitStats
from trainguard.preflight.scan.worst_batch import WorstBatch
from trainguard.runtime.guard import Guard

STREAM_ROWS = 10_000
"""How much of a stream is read unless `max_rows` says otherwise. It may be endless."""
SAMPLE_ROWS, SAMPLE_TOKENS, SMALLEST_SAMPLE = 2048, 500_000, 64
"""How much of a scanned dataset is collated. One that is no larger is collated whole."""

Arguments = Callable[[Any], dict[str, Any]]
"""Maps a batch to the model's arguments, for a loop that does not call `model(**batch)`."""


def _prompts_in_loss(trainer: Any) -> str:
    is_chat = WITH_PROMPTS[trainer] == "messages"
    key = "assistant_only_loss" if is_chat else "completion_only_loss"
    text = f"the prompts are in the loss too; set {key} to true to train only on the answers"
    if is_chat and getattr(trainer.args, "completion_only_loss", None):
        text += " (completion_only_loss has no effect without prompt and completion columns)"
    return text


class SplitReader:
    def __init__(self, guard: Guard, loader: Any, arguments: Arguments | None = None) -> None:
        self._guard, self._reporter, self._arguments = guard, guard.reporter, arguments
        self._stats, self._is_train = SplitStats(), guard.reporter.split == "train"
        self._loader = before_device(loader)
        is_known = is_transparent(self._loader) and self._loader.batch_sampler is not None
        self.dataset: Any = unsharded(self._loader.dataset) if is_known else None
        """None if the batches can be obtained only by iterating over the loader."""
        is_indexed = is_known and not isinstance(self.dataset, IterableDataset)
        self._fetcher = new_fetcher(self.dataset, self._loader.collate_fn) if is_indexed else None
        self._min_batch_rows = 0
        """A smaller batch is the end of a partial read, and training would not build it."""
        self._passes = PassCheck(guard, self._build if is_indexed else None)
        size = getattr(getattr(self._loader, "batch_sampler", None), "batch_size", None) or 0
        self.worst = WorstBatch(None, size)

    def read(self, max_rows: int | None, limit: int | None) -> dict[str, Any]:
        scanned = None
        try:
            if self._fetcher is not None:
                scanned = self._read_indexed(max_rows)
            else:
                self._read_stream(max_rows or STREAM_ROWS)
        except UserCodeError as error:
            self._reporter.emit(BuildFailure("data set", str(error), error.location))
        self._passes.conclude()
        if self._is_train and self._guard.run.trainer in WITH_PROMPTS and self._stats.trains_prompts:
            summarise(self._reporter.report, "loss", _prompts_in_loss(self._guard.run.trainer))
        return self._stats.summary(scanned, limit)

    def _build(self, rows: list[int]) -> Any:
        assert self._fetcher is not None
        batch = self._fetcher.fetch(rows)
        return batch if self._arguments is None else self._arguments(batch)

    def _read_indexed(self, max_rows: int | None) -> ArrowScan | None:
        total, scanned = len(self.dataset), None
        count = min(total, max_rows or total)
        sampling = Sampling(self._loader, total, max_rows, most=max(total, STREAM_ROWS))
        if sampling.is_plain:
            self.worst = WorstBatch(self._build, self._loader.batch_sampler.batch_size)
        if sampling.is_plain and (sampling.was_cut or self._ends_within_an_epoch()):
            self._min_batch_rows = self._loader.batch_sampler.batch_size
        fetch = GuardedFetcher(self._fetcher, lambda built: built).fetch
        if self._arguments is None and token_columns(self.dataset):
            with self._progress("scanning", count) as bar:
                scanned = scan_arrow(self.dataset, count, self._guard.run.bounds.allowed, bar.update)
        if scanned is not None and (wanted := _sample_size(scanned)) < count:
            self._read_sample(scanned, sampling, fetch, wanted)
        else:
            self._examine("collating", ((fetch(rows), size) for rows, size in sampling.all()), count)
            if self._is_train and not sampling.was_cut:
                self._guard.monitors.send_data_end()
        if sampling.was_cut:
            self._note_partial(f"{count:,} of {total:,}" if count < total else f"{self._stats.rows:,} sampled")
        return scanned

    def _ends_within_an_epoch(self) -> bool:
        if (trainer := self._guard.run.trainer) is None:
            return False
        args = trainer.args
        return self._is_train and 0 < args.max_steps * args.gradient_accumulation_steps < len(self._loader)

    def _read_sample(
        self, scanned: ArrowScan, sampling: Sampling, fetch: Callable[[Any], CollatedBatch], wanted: int
    ) -> None:
        coverage = self._reporter.report.coverage
        rows, tokens = coverage.rows + scanned.rows, coverage.tokens + scanned.tokens
        # Shortest and longest rows land in one batch, which shows a collator that does not pad.
        odd = sorted(scanned.odd.items(), key=lambda item: item[0][0] != "length")
        typical, others = sampling.some(wanted, list(dict.fromkeys(row for _, found in odd for row in found)))
        self._examine("collating", ((fetch(batch), len(flat(batch))) for batch in typical), wanted)
        self._examine("collating", ((fetch(batch), 0) for batch in others), 0)
        coverage.rows, coverage.tokens = rows, tokens
        if self._is_train:
            if not sampling.was_cut and sampling.is_plain and (unlabelled := scanned.unlabelled) is not None:
                self._reporter.emit(LabelColumn(scanned.rows, unlabelled, tuple(sorted(scanned.unlabelled_rows))))
            reason = f"all rows were scanned, but the collator ran only on a sample of {wanted:,} and on the outliers"
            self._reporter.skip(reason, Supervision)

    def _read_stream(self, limit: int) -> None:
        self._examine("streaming", self._iterated(limit) if self.dataset is None else self._streamed(limit), limit)
        if (count := self._stats.rows) >= limit:
            self._note_partial(f"{count:,} streamed")
        elif count == 0:
            self._reporter.emit(EmptyData())
        elif self._is_train:
            self._guard.monitors.send_data_end()

    def _streamed(self, limit: int) -> Iterator[tuple[CollatedBatch, int]]:
        collation, size = Collation(self._loader.collate_fn, self.dataset), self._loader.batch_size
        self._min_batch_rows = size
        with user_code():
            stream = islice(self.dataset, limit)
        while True:
            with user_code():
                rows = list(islice(stream, size))
            if not rows or (len(rows) < size and self._loader.drop_last):
                return
            count = len(rows)  # The collator may empty the list.
            yield collation.build(operator.call, rows), count

    def _iterated(self, limit: int) -> Iterator[tuple[CollatedBatch, int]]:
        tap = LoaderTap(self._loader)
        try:
            with user_code():
                iterator = iter(self._loader)
            while self._stats.rows < limit and (collated := tap.take(iterator)) is not None:
                if collated.error is not None and not collated.facts:
                    collated.facts = (read_failure(collated.error),)
                shapes = [column.shape for column in collated.batch.columns.values()] if collated.batch else []
                yield collated, max(next((shape[0] for shape in shapes if shape), 1), 1)
                if collated.error is not None:
                    return  # An iterator that has raised may give no more.
        finally:
            tap.close()

    def _examine(self, verb: str, batches: Iterable[tuple[CollatedBatch, int]], total: int) -> None:
        """Each batch comes with how many rows it adds to the figures: none if it was picked for being extreme."""
        with self._progress(verb, total) as bar:
            for collated, size in batches:
                self._stats.rows += size
                with self._reporter.catch_internal("batch"):
                    if self._arguments is not None and (built := collated.batch) is not None:
                        collated.inputs = self._arguments(collated.inputs)
                        collated.batch = batch_facts(collated.inputs, built.rows, built.offsets)
                    batch = self._guard.checker.check(collated)
                    self._passes.add(collated.inputs, batch, is_real=(len(batch.rows) or size) >= self._min_batch_rows)
                    self.worst.add(collated.inputs, batch)
                    if size:
                        self._stats.add(batch)
                bar.update(size)

    def _progress(self, verb: str, total: int) -> Any:
        """Shown on a terminal only, and only once the work has taken a moment."""
        title = f"{verb} {self._reporter.split}"
        return tqdm(total=total, desc=title, unit=" rows", leave=False, delay=0.5, disable=None)

    def _note_partial(self, amount: str) -> None:
        self._reporter.skip(f"only the first {amount} {self._reporter.split} rows were read", Batch, IndexOutOfRange)


def _sample_size(scanned: ArrowScan) -> int:
    return min(SAMPLE_ROWS, max(SMALLEST_SAMPLE, SAMPLE_TOKENS * scanned.rows // max(scanned.tokens, 1)))


def read_failure(error: BaseException) -> BuildFailure:
    return BuildFailure("data set", describe(error), raised_at(error, prefer_user_code=True))
