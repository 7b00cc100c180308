"""Observes whether gradients can reach the parameters, and whether the optimizer holds them."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from trainguard.checks.monitor import DONE, Monitor
from trainguard.checks.update.facts.trainable import AllFrozen, DetachedLoss, OptimizerCoverage
from trainguard.compat import models
from trainguard.compat.deepspeed_ import keeps_master_weights, parameter_groups
from trainguard.compat.optimizers import is_plain_optimizer, prepared_optimizers, steps_in_backward
from trainguard.compat.ownership import user_callback, user_method
from trainguard.compat.peft_ import adapter_configs
from trainguard.compat.shards import full_size, is_shard
from trainguard.compat.torch_.graph import may_reach_weights
from trainguard.compat.torch_.tensors import has_values, version
from trainguard.compat.transformers_.trainer import STEP_EVENTS
from trainguard.core.facts.batch import Batch
from trainguard.inspection.batch import copy_to
from trainguard.isolation.dry_run import Unavailable
from trainguard.probes.model_dry_run import Subject

# Loss code often returns a constant at or near zero for a batch that has no targets.
_MAX_PLACEHOLDER_LOSS = 1e-6
# Distinguishing that from a real loss needs a read from the device, so only the first passes are followed.
_FOLLOWED_PASSES = 16


class TrainableMonitor(Monitor):
    facts = (AllFrozen, DetachedLoss, OptimizerCoverage)

    def prepare(self) -> None:
        self._model = models.unwrapped(self.run.model)
        self._parameters = list(self._model.parameters())
        self._shards = {name: p for name, p in self._model.named_parameters() if models.is_dtensor(p)}
        """After an evaluation, FSDP2 may leave gathered copies in their places."""
        self._flags: list[bool] | None = None
        self._frozen: AllFrozen | None = None
        self._passes = _FOLLOWED_PASSES if self.wants(DetachedLoss) else 0
        self._doubtful_loss: torch.Tensor | None = None
        self._versions: dict[int, int] = {}
        """The versions of parameters that are in no known optimizer. Custom code gets one step to change them."""
        self._step: int | None = None

    def preflight(self) -> None:
        self._inspect()

    def batch(self, inputs: Any, batch: Batch) -> Any:
        # A callback may unfreeze the model before its first step, and no dry run calls one.
        may_unfreeze = self._frozen and self.trainer is not None and user_callback(self.trainer, *STEP_EVENTS)
        if self._passes and not self.live and not may_unfreeze:
            self._follow_in_dry_run(inputs)
        return DONE

    def forward(self, batch: Batch) -> Any:
        # Not at the start: callbacks freeze and unfreeze layers as training, an epoch or a step begins.
        if self.reporter.step != self._step:
            self.end()
            self._step = self.reporter.step
            self._inspect()
        return None if self._versions else DONE

    def end(self) -> None:
        if self._versions:
            self._report_coverage(self._optimizers())

    pause = end

    def loss(self, loss: Any, batch: Batch) -> Any:
        if self._passes and isinstance(loss, torch.Tensor):
            self._passes -= 1
            if self._may_train(loss):
                self._passes = 0
            elif not loss.requires_grad:
                self._report_detached(has_graph=False)
            elif self._frozen is None:
                self._doubtful_loss = loss
        return None if self._passes else DONE

    def after_backward(self) -> Any:
        if (loss := self._doubtful_loss) is not None:
            self._doubtful_loss = None
            if any(parameter.grad is not None for parameter in self._parameters):
                self._passes = 0
            elif not _is_placeholder(loss):
                self._report_detached(has_graph=True)
        return None if self._passes else DONE

    def _optimizers(self) -> list[Any]:
        run = self.run
        attributes = vars(run.trainer).values() if run.trainer is not None else ()
        return _optimizers_in([run.optimizer, prepared_optimizers(run.accelerator), *attributes])

    def _inspect(self) -> None:
        flags = [parameter.requires_grad for parameter in self._parameters]
        if flags == self._flags:
            return
        self._flags, self._frozen, optimizers = flags, None, self._optimizers()
        self.reporter.checked(AllFrozen)
        if not any(tensor.requires_grad for tensor in (*self._model.parameters(), *_held_tensors(optimizers).values())):
            idle = (
                name for name, config, _ in adapter_configs(self._model) if getattr(config, "inference_mode", False)
            )
            self._frozen = AllFrozen(
                len(list(self._model.parameters())), tuple(idle), adapter=self.setup.hyperparameters.adapter
            )
            self.emit(self._frozen, "train")  # The same split as a failed backward pass, so both are one finding.
        elif self.run.optimizer is None:
            self.reporter.leave_to_run("the optimizer is built when training starts", OptimizerCoverage)
        elif not optimizers:
            self.skip("the optimizer does not show which parameters it updates", OptimizerCoverage)
        else:
            self._report_coverage(optimizers)

    def _report_coverage(self, optimizers: list[Any]) -> None:
        held, parameters = _held_tensors(optimizers), dict(self._model.named_parameters())
        parameters |= {name: p for name, p in self._shards.items() if not models.is_dtensor(parameters.get(name, p))}
        trainable = {name: p for name, p in parameters.items() if p.requires_grad}
        missed = {name: p for name, p in trainable.items() if id(p) not in held and not steps_in_backward(p)}
        if self._versions:
            missed = {name: p for name, p in missed.items() if self._versions.get(id(p)) == version(p)}
            self._versions = {}
        elif self.live and self.setup.custom_update:
            self._versions = {id(p): version(p) for p in missed.values()}
        if not missed:
            self.emit(OptimizerCoverage())
        if self._versions or not missed:
            return
        in_model = set(map(id, parameters.values()))
        foreign = [tensor for key, tensor in held.items() if key not in in_model]
        direct = all(is_plain_optimizer(optimizer) or keeps_master_weights(optimizer) for optimizer in optimizers)
        direct &= not models.is_sharded(self._model) or all(map(is_shard, missed.values()))
        if foreign and not (direct and all(isinstance(tensor, nn.Parameter) for tensor in foreign)):
            reason = "the optimizer holds separate tensors, which may be copies of the model's parameters"
            self.skip(reason, OptimizerCoverage)
            return
        foreign = [tensor for tensor in foreign if tensor.requires_grad]
        shapes = set(map(models.full_shape, parameters.values()))
        others = any(models.full_shape(tensor) not in shapes for tensor in foreign)
        counts = _count_elements(missed), len(trainable), _count_elements(trainable), len(foreign)
        self.emit(OptimizerCoverage(tuple(missed), *counts, others, self._step))

    def _may_train(self, loss: torch.Tensor) -> bool:
        return may_reach_weights(loss, _held_tensors(self._optimizers()))

    def _report_detached(self, *, has_graph: bool) -> None:
        self._passes = 0
        if self._frozen is not None:
            if not has_graph:
                self.emit(replace(self._frozen, backward_fails=True))
            return
        trainable = sum(parameter.requires_grad for parameter in self._parameters)
        checkpointing = any(vars(module).get("gradient_checkpointing") is True for module in self._model.modules())
        self.emit(DetachedLoss(trainable, has_graph, checkpointing))

    def _follow_in_dry_run(self, inputs: Any) -> None:
        """Build the graph of a custom loss or model on fake weights."""

        def experiment(subject: Subject) -> tuple[bool, bool]:
            with torch.enable_grad():
                loss = subject.loss(copies)
            if not isinstance(loss, torch.Tensor):
                raise Unavailable("the loss is not a tensor")
            filled = any(parameter.grad is not None for parameter in subject.model.parameters())
            trains = filled or self._may_train(loss) or (loss.requires_grad and _is_placeholder(loss))
            return not trains, loss.requires_grad

        if self.setup.model.stock and not self.setup.custom_loss:
            return
        if user_method(self.trainer, "training_step") or (self.trainer is None and self.setup.custom_loss):
            self.skip("only the run shows which gradients its custom training step computes", DetachedLoss)
            return
        copies = copy_to(inputs)
        try:
            is_detached, has_graph = self.run.dry_run.run(experiment, "fake")
        except Unavailable:
            self.skip("the loss cannot be followed back to the parameters without weights", DetachedLoss)
            return
        if is_detached:
            self._report_detached(has_graph=has_graph)


def _is_placeholder(loss: torch.Tensor) -> bool:
    return has_values(loss) and not loss.detach().abs().sum().item() > _MAX_PLACEHOLDER_LOSS


def _optimizers_in(candidates: Iterable[Any]) -> list[Any]:
    """The optimizers among the candidates and in their lists and dicts, and those that they wrap."""
    found: dict[int, Any] = {}
    pending = list(candidates)
    while pending:
        value = pending.pop()
        items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
        for item in items:
            if not isinstance(item, Optimizer):
                break  # A collection of optimizers holds nothing else, and a list of data rows may be long.
            if id(item) not in found:
                found[id(item)] = item
                pending.extend(vars(item).values())
    return list(found.values())


def _held_tensors(optimizers: Iterable[Any]) -> dict[int, torch.Tensor]:
    groups = [group for optimizer in optimizers for group in parameter_groups(optimizer)]
    return {id(tensor): tensor for group in groups for tensor in group["params"]}


def _count_elements(parameters: dict[str, nn.Parameter]) -> int:
    return sum(map(full_size, parameters.values()))
