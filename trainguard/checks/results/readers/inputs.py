"""Whether a batch's inputs can tell its rows apart."""

from collections.abc import Collection
from typing import Literal

import torch

from trainguard.checks.results.readers.items import MASK
from trainguard.core.facts.batch import Batch

Inputs = Literal["", "constant", "masked"]
_MIN_ROWS, _SUMMED_VALUES = 3, 16


def read_inputs(batch: Batch, targets: Collection[str]) -> Inputs:
    """`targets` are the keys of the columns that are no inputs. Tensors on an accelerator are not read."""
    inputs = {
        key: value
        for key, value in batch.values.items()
        if value.ndim > 1 and key not in targets and batch.columns[key].role != "labels"
    }
    if not inputs or not all(value.is_cpu and len(value) >= _MIN_ROWS for value in inputs.values()):
        return ""
    if all(_is_constant(value) for key, value in inputs.items() if key != MASK):
        return "constant"
    ids, others = inputs.get("input_ids"), inputs.keys() - {"input_ids", MASK, "token_type_ids", "position_ids"}
    if ids is None or others or MASK not in inputs or inputs[MASK].shape != ids.shape:
        return ""
    visible = batch.array("input_ids")[batch.mask(MASK)]
    return "masked" if len(visible) <= len(ids) < ids.numel() // 2 or (visible == visible[:1]).all() else ""


def sum_of_inputs(batch: Batch, rows: int) -> int:
    """Of the token ids, or of a few values of each row. It does not depend on the order of the rows."""
    for key, value in batch.values.items():
        if value.ndim < 2 or not value.is_cpu or batch.columns[key].role == "labels" or key.endswith("mask"):
            continue
        if batch.columns[key].integer:
            return int(batch.array(key)[:rows].sum())
        if value.is_floating_point() and value.is_contiguous():
            flat = value.detach().flatten(1)[:rows]
            return int((flat[:, :: flat.shape[1] // _SUMMED_VALUES + 1].float().nan_to_num() * 1000).long().sum())
    return 0


def _is_constant(value: torch.Tensor) -> bool:
    return all(torch.equal(value[0], row) for row in value[1:])
