"""Reads the model's own cross-entropy in the first steps of a trainer that has loss code of its own.

That code may scale the loss or add to it, so the value is taken where the model returns it. It counts only if the
model got the batch's own ids and labels, and the loss that is trained on is made from it.
"""

from contextlib import ExitStack
from math import isfinite
from typing import Any

import torch
from torch import Tensor, nn

from trainguard.checks.monitor import DONE, Monitor
from trainguard.checks.update.facts import OpeningLoss
from trainguard.checks.update.readers import gradients
from trainguard.checks.update.readers.opening_loss import explain_opening
from trainguard.compat import models
from trainguard.compat.ownership import user_method
from trainguard.compat.torch_ import graph
from trainguard.compat.torch_.tensors import is_plain
from trainguard.compat.transformers_ import loading
from trainguard.core.facts.batch import IGNORE, Batch
from trainguard.tracing.hooks import Hook

OPENING_STEPS = 2
_UNKNOWN = "the loss is not known to be a mean cross-entropy"


def expects_opening(monitor: Monitor) -> bool:
    """Whether the first losses can be judged. If not, the report is told why."""
    setup = monitor.setup
    monitor.reporter.not_applicable("the run does not open with two steps of a pretrained language model", OpeningLoss)
    if not (monitor.wants(OpeningLoss) and setup.model.vocabulary and setup.model.stock):
        return False
    if monitor.trainer is None or setup.label_smoothing:
        monitor.skip(_UNKNOWN, OpeningLoss)
        return False
    if not loading.knows_loaded(monitor.run.model):
        monitor.skip(loading.NOT_RECORDED, OpeningLoss)
        return False
    return not setup.model.virtual_tokens and gradients.is_pretrained_language_model(monitor.run.model)


class OpeningMonitor(Monitor):
    """Without such code, `StepMonitor` has these losses in the read that it makes anyway."""

    facts = (OpeningLoss,)
    live_only = "it needs a running optimizer"

    def prepare(self) -> None:
        self._watching = False
        self._hooks = ExitStack()
        self._bugs: list[Exception] = []
        self._calls: list[tuple[Any, Tensor, dict[str, Any]]] = []
        """For each call of the model in this pass: the node of its loss, the value, and the arguments."""
        self._total, self._targets = 0.0, 0
        self._rows: tuple[int, ...] = ()
        self._losses: list[float] = []

    def start(self) -> None:
        if not (self.setup.custom_loss and expects_opening(self)) or self.trainer.state.global_step:
            return
        if not self.run.traceable or user_method(models.without_adapters(self.run.model), "loss_function"):
            self.skip(_UNKNOWN, OpeningLoss)
        else:
            self._watching = True

    def forward(self, batch: Batch) -> Any:
        self.close()
        if not self._watching:
            return DONE
        hook = Hook(self._after_model, self._bugs)
        self._hooks.push(self.run.dry_run.model.register_forward_hook(hook, with_kwargs=True))
        return None

    def loss(self, loss: Any, batch: Batch) -> Any:
        calls = self._calls
        self.close()
        if self._bugs:
            raise self._bugs[0]
        if not self._watching:
            return DONE
        behind = set(graph.nodes(loss, stop_at=graph.PRODUCTS))
        sums = (self._summed(*call) for call in calls if call[0] in behind and _is_the_batch(call[2], batch))
        if (found := next(filter(None, sums), None)) is None:
            self.skip("the loss is not made from the model's own cross-entropy on the batch's labels", OpeningLoss)
            self._watching = False
            return DONE
        self._total, self._targets, self._rows = (
            self._total + found[0],
            self._targets + found[1],
            self._rows + batch.rows,
        )
        return None

    def before_update(self) -> Any:
        if self._watching and self._targets and isfinite(self._total):
            self._losses.append(self._total / self._targets)
            if len(self._losses) < OPENING_STEPS:
                self._total, self._targets, self._rows = 0.0, 0, ()
                return None
            self.emit(explain_opening(OpeningLoss(tuple(self._losses), self._rows), self.run.model, self.setup))
        elif self._watching:
            self.skip("a first step has no finite loss that could be read", OpeningLoss)
        self._watching = False
        return DONE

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
            trained = labels[..., 1:] if self.setup.model.causal else labels
        targets = int((trained != IGNORE).sum())
        if graph.reduction(node) == "mean":
            return float(value) * targets, targets
        if count is not None and graph.kind(node) == "Div" and graph.reduction(node.next_functions[0][0]) == "sum":
            return float(value) * float(count), targets
        return None


def _is_the_batch(arguments: dict[str, Any], batch: Batch) -> bool:
    """The labels may have been cut to where they are trained."""
    ids, labels = arguments.get("input_ids"), arguments.get("labels")
    if not (isinstance(ids, Tensor) and isinstance(labels, Tensor) and {"input_ids", "labels"} <= batch.values.keys()):
        return False
    own, given = batch.values["labels"].cpu(), labels.cpu()
    return torch.equal(ids.cpu(), batch.values["input_ids"]) and torch.equal(given[given != IGNORE], own[own != IGNORE])
