"""Holds the arguments with which a model is called against its batch."""

from collections.abc import Mapping
from typing import Any

import torch

from trainguard.checks.labels.facts import MisplacedColumn, UnshiftedDecoder
from trainguard.checks.monitor import DONE, ModelCall, Monitor
from trainguard.compat.torch_.tensors import has_values
from trainguard.core.facts.batch import Batch
from trainguard.inspection.source import caller

_NAMES = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "labels")
_FEWEST_TARGETS = 8


class ModelCallMonitor(Monitor):
    facts = (MisplacedColumn, UnshiftedDecoder)

    def prepare(self) -> None:
        self.reporter.not_applicable(
            "no loop of your own calls a library's model with a batch's columns", MisplacedColumn
        )

    def batch(self, inputs: Any, batch: Batch) -> Any:
        if self.setup.library_pass:
            self._compare_decoder(batch.values, batch.rows)
        return DONE

    def called(self, call: ModelCall) -> None:
        if not (self.setup.model.stock and isinstance(call.inputs, Mapping)):
            return
        self.reporter.checked(MisplacedColumn)
        for name, value in call.arguments.items():
            column = next((key for key in _NAMES if value is not None and call.inputs.get(key) is value), name)
            # A causal model's labels are its inputs, and a decoder may be called with the labels as its own.
            if (
                name in _NAMES
                and value is not call.inputs.get(name)
                and {name, column} != {"input_ids", "labels"}
                and column != name
            ):
                self.emit(MisplacedColumn(column, name, call.place or caller()))
                return
        self._compare_decoder(call.arguments, ())

    def _compare_decoder(self, given: Mapping[str, Any], rows: tuple[int, ...]) -> None:
        ids, labels = given.get("decoder_input_ids"), given.get("labels")
        if not (isinstance(ids, torch.Tensor) and isinstance(labels, torch.Tensor) and self.setup.model.vocabulary):
            return
        if ids.shape == labels.shape and has_values(ids) and (trained := labels >= 0).sum() >= _FEWEST_TARGETS:
            self.emit(UnshiftedDecoder(bool((ids == labels)[trained].all()), rows))
