"""What kind of problem the label column poses, and the numbers that the model gets for it."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from trainguard.preflight.dialects.paired.data import Splits
from trainguard.preflight.errors import BadInput

_UNLABELLED = -1


@dataclass(frozen=True)
class Labels:
    problem_type: str
    ids: dict[Any, int]

    def encode(self, label: Any) -> Any:
        if self.problem_type == "regression":
            return float(label)
        if self.problem_type == "multi_label_classification":
            return [float(name in label) for name in self.ids]
        return self.ids.get(label, _UNLABELLED)


def read_labels(splits: Splits, column: str, *, regression: bool | None) -> Labels:
    values = {split: rows.with_format("arrow")[:].column(column) for split, rows in splits.raw.items()}
    for split, labels in values.items():
        if labels.null_count:
            row = labels.is_null().index(True).as_py()
            raise BadInput("data", f"row {row} of the {split} split has no {column!r}", splits.where(split))
    kind = values["train"].type
    if pa.types.is_floating(kind) if regression is None else regression:
        return Labels("regression", {})
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind)
    found = {
        label
        for labels in values.values()
        for chunk in labels.chunks
        for label in (chunk.flatten() if is_list else chunk).unique().to_pylist()
    } - {_UNLABELLED}
    if names := getattr(splits.raw["train"].features[column], "names", None):
        found = set(range(len(names)))
    if len(found) < 2:
        message = f"the column {column!r} holds fewer than two classes, so there is nothing to tell apart"
        raise BadInput("data", message, splits.where("train"))
    ordered = sorted(found, key=lambda label: (type(label).__name__, label))
    problem_type = "multi_label_classification" if is_list else "single_label_classification"
    return Labels(problem_type, {label: index for index, label in enumerate(ordered)})
