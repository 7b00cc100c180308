"""In preflight, which otherwise reads a stream in one process: what each loader worker would draw from it."""

import warnings
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from trainguard.batches.collate import OPENING_BATCHES
from trainguard.batches.rows_vs_batch import worker_batch
from trainguard.compat.torch_.loader import base_loader, unsharded
from trainguard.facts.labels import WorkerBatch
from trainguard.inspection.source import describe
from trainguard.monitors.base import Monitor


class Workers(Monitor):
    facts = (WorkerBatch,)

    def preflight(self) -> None:
        trainer = self.run.trainer
        if trainer is None or not isinstance(trainer.train_dataset, IterableDataset):
            return
        split, self.guard.split = self.guard.split, "train"
        try:
            with warnings.catch_warnings(action="ignore"):
                drawn = _draw(base_loader(trainer.get_train_dataloader()))
        except Exception as error:
            self.guard.skip(f"the loader's workers could not read the stream ({describe(error)})", WorkerBatch)
        else:
            for fact in drawn:
                self.guard.feed(fact)
        finally:
            self.guard.split = split


class _Digests:
    """Takes the collator's place."""

    built = 0

    def __call__(self, rows: Any) -> list[WorkerBatch]:
        self.built += 1
        return list(worker_batch(rows, self.built - 1))


def _draw(real: DataLoader | None) -> list[WorkerBatch]:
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
    return [fact for facts in islice(loader, OPENING_BATCHES * real.num_workers) for fact in facts]
