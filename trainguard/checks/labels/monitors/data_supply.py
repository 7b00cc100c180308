"""Observes what the dataset supplies, and how much of it reaches the batches."""

import warnings
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from trainguard.batches import rows_vs_batch
from trainguard.batches.collate import COMPARED_BATCHES
from trainguard.checks.labels.facts import DroppedColumns, IgnoredMask, Pairs, WorkerBatch
from trainguard.checks.monitor import DONE, Monitor
from trainguard.compat.datasets_ import is_arrow
from trainguard.compat.torch_.loader import base_loader, unsharded
from trainguard.compat.transformers_.trainer import expected_columns
from trainguard.core.facts.batch import Batch
from trainguard.isolation.dry_run import Unavailable, user_code

_SHOWN_TOKENS = 8


class PreferenceMonitor(Monitor):
    """The two sides of preference pairs, as the model gets them."""

    facts = (Pairs,)

    def prepare(self) -> None:
        names = " ".join(expected_columns(self.trainer)) if self.trainer is not None else ""
        # A trainer that reads both sides from a row gets the chosen ones stacked on the rejected ones.
        self._stacked = "chosen" in names and "rejected" in names
        self._stacked |= not names and self.trainer is not None and "ref_model" in vars(self.trainer)

    def sample(self, batch: Batch) -> Any:
        if (sides := self._sides(batch)) is None:
            self.reporter.not_applicable("the batches hold no preference pairs of text", Pairs)
            return None if self._stacked or any("chosen" in key for key in batch.columns) else DONE
        equal = np.array([np.array_equal(*pair) for pair in zip(*sides, strict=True)])
        if not equal.any():
            self.emit(Pairs(equal, ()))
            return None
        rows = tuple(np.array(batch.rows)[equal].tolist()) if len(batch.rows) == len(equal) else ()
        first = sides[0][int(equal.argmax())]
        self.emit(Pairs(equal, rows, tuple(first[-_SHOWN_TOKENS:].tolist()), len(first)))
        return None

    def _sides(self, batch: Batch) -> tuple[list[np.ndarray], list[np.ndarray]] | None:
        # Pairs may have the same words and differ in an image.
        if any(value.ndim > 2 and ("chosen" in key or "rejected" in key) for key, value in batch.values.items()):
            return None
        for key in batch.columns:
            if "chosen" in key and "input_ids" in key:
                chosen, rejected = _tokens(batch, key), _tokens(batch, key.replace("chosen", "rejected"))
                return (chosen, rejected) if chosen and len(chosen) == len(rejected) else None
        both = _tokens(batch, "input_ids") if self._stacked else []
        half = len(both) // 2
        if half and len(both) == 2 * (len(batch.rows) or half):
            return both[:half], both[half:]
        return None


def _tokens(batch: Batch, key: str) -> list[np.ndarray]:
    """Each row without its padding."""
    if (column := batch.columns.get(key)) is None or len(column.shape) != 2 or column.high is None:
        return []
    mask_key = key.replace("input_ids", "attention_mask")
    if (mask := batch.columns.get(mask_key)) is None or mask.shape != column.shape:
        return list(batch.array(key))
    return [row[real] for row, real in zip(batch.array(key), batch.mask(mask_key), strict=True)]


class RemovedColumnMonitor(Monitor):
    """The columns that Trainer takes out of an Arrow dataset, which no collator ever sees."""

    facts = (DroppedColumns, IgnoredMask)

    def prepare(self) -> None:
        self._left = 0
        if (trainer := self.trainer) is None or not is_arrow(trainer.train_dataset):
            return
        self._kept = expected_columns(trainer)
        self._removed = {name for name in trainer.train_dataset.column_names if name not in self._kept}
        if self._kept and self._removed and trainer.args.remove_unused_columns and len(trainer.train_dataset):
            # Arrow's own format runs no transform and decodes no image.
            self._table = trainer.train_dataset.with_format("arrow")
            self._left = COMPARED_BATCHES

    def batch(self, inputs: Any, batch: Batch) -> Any:
        if not self._left:
            return DONE
        if self._left == COMPARED_BATCHES:
            for dropped in rows_vs_batch.dropped_columns(self._table[0].to_pylist()[0], self._kept, inputs):
                self.emit(dropped)
        masks = self._removed.intersection(rows_vs_batch.MASKS)
        self._left = self._left - 1 if masks else 0
        if masks and batch.rows and max(batch.rows) < len(self._table):
            table = self._table[list(batch.rows)]
            wanted = {"input_ids", "attention_mask", "labels", *masks}
            rows = table.select([name for name in table.column_names if name in wanted]).to_pylist()
            for fact in rows_vs_batch.ignored_masks(rows, batch.values, self._kept, batch.rows, None):
                if fact.removed:
                    self.emit(fact)
        return None


class WorkerMonitor(Monitor):
    """In preflight, which otherwise reads a stream in one process: what each loader worker would draw from it."""

    facts = (WorkerBatch,)

    def prepare(self) -> None:
        self.reporter.not_applicable("no stream is read by several loader workers", WorkerBatch)

    def preflight(self) -> None:
        trainer = self.trainer
        if trainer is None or not isinstance(trainer.train_dataset, IterableDataset):
            return
        try:
            with warnings.catch_warnings(action="ignore"):
                drawn = _draw(trainer)
        except Unavailable as error:
            self.skip(f"the loader's workers could not read the stream ({error})", WorkerBatch)
        else:
            for fact in drawn:
                self.emit(fact, "train")


class _Digests:
    """Takes the collator's place."""

    built = 0

    def __call__(self, rows: Any) -> list[WorkerBatch]:
        self.built += 1
        return list(rows_vs_batch.worker_batch(rows, self.built - 1))


def _draw(trainer: Any) -> list[WorkerBatch]:
    with user_code():
        real = base_loader(trainer.get_train_dataloader())
    if real is None or real.num_workers < 2:
        return []
    loader = DataLoader(
        unsharded(real.dataset),
        batch_size=real.batch_size,
        num_workers=real.num_workers,
        collate_fn=_Digests(),
        worker_init_fn=real.worker_init_fn,
        multiprocessing_context=real.multiprocessing_context,
    )
    with user_code():
        return [fact for facts in islice(loader, COMPARED_BATCHES * real.num_workers) for fact in facts]
