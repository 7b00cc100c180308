"""Reads a classifier's class names and counts from the stored dataset, without running any dataset code."""

from collections import Counter
from typing import Any

from trainguard.checks.labels.facts import ClassNames, SplitClasses
from trainguard.checks.monitor import Monitor
from trainguard.compat import models
from trainguard.compat.datasets_ import is_plain_arrow, storage_of

_LABEL_COLUMNS = ("labels", "label", "ner_tags")
MAX_ROWS_COUNTED = 1_000_000


class ClassMonitor(Monitor):
    facts = (ClassNames,)

    def start(self) -> None:
        if not self.setup.model.classes or self.trainer is None or (train := _read(self.trainer.train_dataset)) is None:
            return
        evals = self.trainer.eval_dataset
        splits = {f"eval_{name}": rows for name, rows in evals.items()} if isinstance(evals, dict) else {"eval": evals}
        names = getattr(getattr(models.without_adapters(self.trainer.model), "config", None), "id2label", None) or {}
        held_out = {split: read for split, rows in splits.items() if (read := _read(rows)) is not None}
        self.emit(ClassNames(train, held_out, tuple(str(names.get(i, names.get(str(i)))) for i in range(len(names)))))

    preflight = start


def _read(dataset: Any) -> SplitClasses | None:
    if is_plain_arrow(dataset) and (key := next((key for key in _LABEL_COLUMNS if key in dataset.features), None)):
        feature, labels = dataset.features[key], []
        if str(getattr(feature, "dtype", "")).startswith("int") and len(dataset) <= MAX_ROWS_COUNTED:
            table, order = storage_of(dataset)
            labels = (table[key] if order is None else table[key].take(order)).to_pylist()
        names = getattr(getattr(feature, "feature", feature), "names", None) or ()
        return SplitClasses(tuple(map(str, names)), _count_classes(labels))
    if type(dataset) in (list, tuple) and 0 < len(dataset) <= MAX_ROWS_COUNTED and type(dataset[0]) is dict:
        key = next((key for key in _LABEL_COLUMNS if key in dataset[0]), None)
        if key is not None:
            return SplitClasses((), _count_classes([row.get(key) for row in dataset if type(row) is dict]))
    return None


def _count_classes(labels: list[Any]) -> Counter[int]:
    return Counter(label for label in labels if type(label) is int and label >= 0)
