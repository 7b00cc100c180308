"""Reads the autograd graph of a custom loss: what goes into its cross-entropy, and which parameters it uses."""

import gc
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from trainguard.checks.monitor import DONE, Monitor
from trainguard.checks.update.facts.losses import IgnoredClass, LossInput
from trainguard.checks.update.facts.trainable import UnregisteredParameters
from trainguard.compat import models
from trainguard.compat.torch_ import graph
from trainguard.core.facts.batch import Batch
from trainguard.inspection.batch import copy_to
from trainguard.isolation.dry_run import Unavailable
from trainguard.probes.model_dry_run import Subject

_LOSS_NAMES = {
    "LogSoftmax": "cross-entropy",
    "BinaryCrossEntropyWithLogits": "binary_cross_entropy_with_logits",
    "NllLoss": "nll_loss",
    "NllLoss2D": "nll_loss",
}
_ACTIVATIONS = ("Softmax", "Sigmoid")
_MAX_CLASSES = 16
"""With more classes, as in a vocabulary, the ignored one may be padding."""
_WAITED_UPDATES = 4
"""Warm-up may begin at a learning rate of zero."""


class LossGraphMonitor(Monitor):
    facts = (LossInput, UnregisteredParameters, IgnoredClass)

    def prepare(self) -> None:
        self._is_custom = not self.setup.library_pass
        self._unregistered: list[tuple[nn.Parameter, torch.Tensor]] = []
        self._updates = 0

    def batch(self, inputs: Any, batch: Batch) -> Any:
        if self.wants(LossInput) and not self.live:
            try:
                self.emit(self.run.dry_run.run(partial(_in_a_dry_run, copy_to(inputs)), "fake"))
            except Unavailable:
                self.reporter.leave_to_run("the loss cannot be computed without weights", LossInput)
        return DONE

    def loss(self, loss: Any, batch: Batch) -> Any:
        if self._is_custom and isinstance(loss, torch.Tensor):
            self.emit(_loss_input(loss))
            self.reporter.checked(*[IgnoredClass] if self.setup.model.classes else [])
            for ignored in _ignored_classes(loss, batch):
                self.emit(ignored)
            if not models.is_sharded(self.run.model):
                self._unregistered = [(p, p.detach().clone()) for p in self._unregistered_parameters(loss)]
        return DONE

    def before_update(self) -> Any:
        """Another optimizer or custom code may train such parameters, so their values are compared."""
        self._updates += 1
        if self._unregistered and self._updates <= _WAITED_UPDATES:
            return None
        unchanged = [
            p for p, before in self._unregistered if p.grad is not None and p.grad.any() and torch.equal(p, before)
        ]
        self._unregistered = []
        if unchanged and (owners := _owners(unchanged)) and all(owner.training for owner in owners.values() if owner):
            names = (
                f"{type(owners.get(id(p))).__name__} {tuple(p.shape)}".replace("NoneType", "Parameter")
                for p in unchanged
            )
            self.emit(UnregisteredParameters(tuple(names), _WAITED_UPDATES))
        return DONE

    def _unregistered_parameters(self, loss: torch.Tensor) -> list[nn.Parameter]:
        """Another whole model, such as a teacher, has an embedding or is about as large as this one."""
        known = {id(p): p.numel() for p in self.run.model.parameters()}
        size = sum(known.values())
        known |= {id(p): 0 for group in getattr(self.run.optimizer, "param_groups", ()) for p in group["params"]}
        found: dict[int, nn.Parameter] = {}
        for node in graph.nodes(loss):
            for leaf in (getattr(source, "variable", None) for source, _ in node.next_functions):
                if isinstance(leaf, nn.Parameter) and id(leaf) not in known:
                    if graph.kind(node) == "Embedding":
                        return []
                    found[id(leaf)] = leaf
        listed = set(map(id, _in_plain_lists(self.run.model)))
        return (
            list(found.values()) if 2 * sum(p.numel() for key, p in found.items() if key not in listed) < size else []
        )


def _in_plain_lists(model: nn.Module) -> Iterator[nn.Parameter]:
    """The parameters of layers in a plain list or dict. A whole model may be kept there on purpose."""
    for holder in (value for module in model.modules() for name, value in vars(module).items() if name[0] != "_"):
        for layer in holder.values() if type(holder) is dict else holder if type(holder) in (list, tuple) else ():
            if isinstance(layer, nn.Module) and type(layer).__module__.startswith("torch."):
                yield from layer.parameters()


def _owners(parameters: list[nn.Parameter]) -> dict[int, nn.Module | None]:
    """A parameter does not know its module, so all objects are searched."""
    owners: dict[int, nn.Module | None] = dict.fromkeys(map(id, parameters))
    for module in (each for each in gc.get_objects() if issubclass(type(each), nn.Module)):
        owners |= {id(p): module for p in vars(module).get("_parameters", {}).values() if id(p) in owners}
    return owners


def _loss_input(loss: torch.Tensor) -> LossInput:
    return next(_probability_inputs(loss), LossInput())


def _probability_inputs(loss: torch.Tensor) -> Iterator[LossInput]:
    for node in graph.nodes(loss, stop_at=graph.PRODUCTS):
        kind = graph.kind(node)
        only_picks = kind.startswith("Nll") and not graph.saved(node, "reduction")  # As a gather would.
        if kind in _LOSS_NAMES and not only_picks:
            source = node.next_functions[0][0]
            while source is not None and graph.only_moves_elements(source):
                source = source.next_functions[0][0]
            if source is not None and graph.kind(source) in _ACTIVATIONS:
                yield LossInput(graph.kind(source).lower(), _LOSS_NAMES[kind])


def _ignored_classes(loss: torch.Tensor, batch: Batch) -> Iterator[IgnoredClass]:
    rows = {column.shape[:1] for column in batch.columns.values()}
    for node in graph.nodes(loss, stop_at=graph.PRODUCTS):
        shape = graph.input_shape(node) if graph.kind(node) == "NllLoss" else None
        if (
            shape
            and len(shape) == 2
            and shape[:1] in rows
            and 0 <= (label := graph.saved(node, "ignore_index")) < shape[1] <= _MAX_CLASSES
        ):
            yield IgnoredClass(label, shape[1])


def _in_a_dry_run(inputs: Any, subject: Subject) -> LossInput:
    with torch.enable_grad():
        return _loss_input(subject.loss(inputs))
