"""Observes the columns that Trainer takes out of an Arrow data set, which no collator ever sees."""

import sys
from typing import Any

from trainguard.batches import rows_vs_batch
from trainguard.batches.collate import OPENING_BATCHES
from trainguard.compat.transformers_.columns import expected_columns, trains_on_prompts
from trainguard.facts.batch import Batch
from trainguard.facts.labels import DroppedColumns, IgnoredMask
from trainguard.monitors.base import Monitor


class RemovedColumns(Monitor):
    facts = (DroppedColumns, IgnoredMask)

    def setup(self) -> None:
        trainer, datasets = self.run.trainer, sys.modules.get("datasets")
        self._left = 0
        if trainer is None or datasets is None or not isinstance(trainer.train_dataset, datasets.Dataset):
            return
        self._kept = expected_columns(trainer)
        self._removed = {name for name in trainer.train_dataset.column_names if name not in self._kept}
        if trains_on_prompts(trainer):
            self._removed.discard("completion_mask")
        if self._removed and trainer.args.remove_unused_columns and len(trainer.train_dataset):
            # Arrow's own format runs no transform and decodes no image.
            self._table = trainer.train_dataset.with_format("arrow")
            self._left = OPENING_BATCHES

    def batch(self, inputs: Any, batch: Batch) -> None:
        if not self._left:
            return
        if self._left == OPENING_BATCHES:
            for dropped in rows_vs_batch.dropped_columns(self._table[0].to_pylist()[0], self._kept, inputs):
                self.guard.feed(dropped)
        masks = self._removed.intersection(rows_vs_batch.MASKS)
        self._left = self._left - 1 if masks else 0
        if masks and batch.rows and max(batch.rows) < len(self._table):
            table = self._table[list(batch.rows)]
            wanted = {"input_ids", "attention_mask", "labels", *masks}
            rows = table.select([name for name in table.column_names if name in wanted]).to_pylist()
            for fact in rows_vs_batch.ignored_masks(rows, batch.values, self._kept, batch.rows, None):
                if fact.removed:
                    self.guard.feed(fact)
