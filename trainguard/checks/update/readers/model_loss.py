"""Reads the cross-entropy that the model returns, before custom loss code scales it or adds to it.

It counts only if the model got the batch's ids and labels, and if the training loss is computed from it.
"""

from contextlib import ExitStack
from math import nan
from typing import Any

import torch
from torch import Tensor, nn

from trainguard.compat.torch_ import graph
from trainguard.compat.torch_.tensors import is_plain
from trainguard.core.facts.batch import IGNORE, Batch
from trainguard.tracing.hooks import Hook


class ModelLossReader:
    def __init__(self, model: nn.Module, *, causal: bool) -> None:
        self._model, self._causal = model, causal
        self._hooks = ExitStack()
        self._bugs: list[Exception] = []
        self._calls: list[tuple[Any, Tensor, dict[str, Any]]] = []
        """For each call of the model in this pass: the graph node of its loss, the value, and the arguments."""
        self._total, self._targets = 0.0, 0

    def before_forward(self) -> None:
        self.close()
        self._hooks.push(self._model.register_forward_hook(Hook(self._after_model, self._bugs), with_kwargs=True))

    def after_forward(self, loss: Any, batch: Batch) -> bool:
        """Adds the cross-entropy from which `loss` was computed. False if there is none."""
        calls = self._calls
        self.close()
        if self._bugs:
            raise self._bugs[0]
        in_loss = set(graph.nodes(loss, stop_at=graph.PRODUCTS))
        sums = (self._summed(*call) for call in calls if call[0] in in_loss and _matches_batch(call[2], batch))
        if (found := next(filter(None, sums), None)) is None:
            return False
        self._total += found[0]
        self._targets += found[1]
        return True

    def take_mean(self) -> float:
        """The mean over the targets since the last call. NaN if there were none."""
        total, targets, self._total, self._targets = self._total, self._targets, 0.0, 0
        return total / targets if targets else nan

    def close(self) -> None:
        self._hooks.close()
        self._calls = []

    def _after_model(self, model: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        loss = output.get("loss") if isinstance(output, dict) else None
        if isinstance(loss, Tensor) and is_plain(loss) and loss.ndim == 0 and loss.grad_fn is not None:
            self._calls.append((loss.grad_fn, loss.detach().clone(), dict(kwargs)))

    def _summed(self, node: Any, value: Tensor, arguments: dict[str, Any]) -> tuple[float, int] | None:
        """The cross-entropy summed over the targets, and their number."""
        labels, count = arguments["labels"], arguments.get("num_items_in_batch")
        if (trained := arguments.get("shift_labels")) is None:
            trained = labels[..., 1:] if self._causal else labels
        targets = int((trained != IGNORE).sum())
        if graph.reduction(node) == "mean":
            return float(value) * targets, targets
        if count is not None and graph.kind(node) == "Div" and graph.reduction(node.next_functions[0][0]) == "sum":
            return float(value) * float(count), targets
        return None


def _matches_batch(arguments: dict[str, Any], batch: Batch) -> bool:
    """The labels may have been cut down to the positions that are trained."""
    ids, labels = arguments.get("input_ids"), arguments.get("labels")
    if not (isinstance(ids, Tensor) and isinstance(labels, Tensor) and {"input_ids", "labels"} <= batch.values.keys()):
        return False
    expected, given = batch.values["labels"].cpu(), labels.cpu()
    has_ids = torch.equal(ids.cpu(), batch.values["input_ids"])
    return has_ids and torch.equal(given[given != IGNORE], expected[expected != IGNORE])
