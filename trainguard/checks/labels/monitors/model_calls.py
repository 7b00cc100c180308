"""Compares the arguments of a model call with the batch that they come from."""

from collections.abc import Mapping
from typing import Any

import torch

from trainguard.checks.labels.facts import ColumnsInPlace, DecoderInputs, MisplacedColumn
from trainguard.checks.monitor import DONE, ModelCall, Monitor
from trainguard.compat.torch_.tensors import has_values
from trainguard.core.facts.batch import Batch
from trainguard.inspection.source import caller

_TOKEN_COLUMNS = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "labels")
_MIN_TARGETS = 8


class ModelCallMonitor(Monitor):
    facts = (MisplacedColumn, ColumnsInPlace, DecoderInputs)

    def batch(self, inputs: Any, batch: Batch) -> Any:
        if self.setup.library_pass:
            self._compare_decoder(batch.values, batch.rows)
        return DONE

    def called(self, call: ModelCall) -> None:
        if not (self.setup.model.stock and isinstance(call.inputs, Mapping)):
            return
        if misplaced := _misplaced_column(call):
            self.emit(MisplacedColumn(*misplaced, call.place or caller()))
        else:
            self.emit(ColumnsInPlace())
            self._compare_decoder(call.arguments, ())

    def _compare_decoder(self, given: Mapping[str, Any], rows: tuple[int, ...]) -> None:
        ids, labels = given.get("decoder_input_ids"), given.get("labels")
        if not (isinstance(ids, torch.Tensor) and isinstance(labels, torch.Tensor) and self.setup.model.vocabulary):
            return
        if ids.shape == labels.shape and has_values(ids) and (trained := labels >= 0).sum() >= _MIN_TARGETS:
            self.emit(DecoderInputs(bool((ids == labels)[trained].all()), rows))


def _misplaced_column(call: ModelCall) -> tuple[str, str] | None:
    """The first column that is passed to a parameter of another name, and that parameter."""
    for name, value in call.arguments.items():
        if name not in _TOKEN_COLUMNS or value is None or value is call.inputs.get(name):
            continue
        column = next((key for key in _TOKEN_COLUMNS if call.inputs.get(key) is value), None)
        # A causal model's labels are its inputs, and a decoder may be called with the labels as its inputs.
        if column is not None and {name, column} != {"input_ids", "labels"}:
            return column, name
    return None
