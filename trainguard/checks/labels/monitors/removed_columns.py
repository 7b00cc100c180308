"""Reads the columns that Trainer removes from an Arrow dataset, which no collator ever sees."""

from typing import Any

from trainguard.batches import rows_vs_batch
from trainguard.batches.collate import COMPARED_BATCHES
from trainguard.checks.labels.facts import DroppedColumns, IgnoredMask
from trainguard.checks.monitor import DONE, Monitor
from trainguard.compat.datasets_ import is_arrow
from trainguard.compat.transformers_.trainer import expected_columns
from trainguard.core.facts.batch import Batch


class RemovedColumnMonitor(Monitor):
    facts = (DroppedColumns, IgnoredMask)

    def prepare(self) -> None:
        self._left = 0
        if (trainer := self.trainer) is None or not is_arrow(trainer.train_dataset):
            return
        self._kept = expected_columns(trainer)
        self._removed = {name for name in trainer.train_dataset.column_names if name not in self._kept}
        if self._kept and self._removed and trainer.args.remove_unused_columns and len(trainer.train_dataset):
            # The Arrow format runs no transform and decodes no image.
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
