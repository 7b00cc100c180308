"""Reads which rows each DataLoader worker would yield. The rest of preflight reads a stream in one process."""

import warnings
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from trainguard.batches import rows_vs_batch
from trainguard.batches.collate import COMPARED_BATCHES
from trainguard.checks.labels.facts import WorkerBatch
from trainguard.checks.monitor import Monitor
from trainguard.compat.torch_.loader import base_loader, unsharded
from trainguard.isolation.dry_run import Unavailable, user_code


class WorkerMonitor(Monitor):
    facts = (WorkerBatch,)

    def preflight(self) -> None:
        trainer = self.trainer
        if trainer is None or not isinstance(trainer.train_dataset, IterableDataset):
            return
        try:
            with warnings.catch_warnings(action="ignore"):
                batches = _read_with_workers(trainer)
        except Unavailable as error:
            self.skip(f"the DataLoader workers could not read the dataset ({error})", WorkerBatch)
        else:
            for fact in batches:
                self.emit(fact, "train")


class _HashingCollator:
    """Replaces the collator, and returns hashes of the rows instead of a batch."""

    built = 0

    def __call__(self, rows: Any) -> list[WorkerBatch]:
        self.built += 1
        return list(rows_vs_batch.worker_batch(rows, self.built - 1))


def _read_with_workers(trainer: Any) -> list[WorkerBatch]:
    with user_code():
        real = base_loader(trainer.get_train_dataloader())
    if real is None or real.num_workers < 2:
        return []
    loader = DataLoader(
        unsharded(real.dataset),
        batch_size=real.batch_size,
        num_workers=real.num_workers,
        collate_fn=_HashingCollator(),
        worker_init_fn=real.worker_init_fn,
        multiprocessing_context=real.multiprocessing_context,
    )
    with user_code():
        return [fact for facts in islice(loader, COMPARED_BATCHES * real.num_workers) for fact in facts]
