"""Observes whether a custom loss accounts for gradient accumulation where Trainer expects it to."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from trainguard.checks.monitor import DONE, Monitor
from trainguard.checks.update.facts.losses import AccumulatedLoss
from trainguard.compat import models, optimizers
from trainguard.compat.ownership import user_method
from trainguard.compat.patcher import Patcher
from trainguard.compat.transformers_.trainer import custom_training_steps, in_stock_step
from trainguard.core.facts.batch import IGNORE, Batch
from trainguard.inspection.batch import copy_to
from trainguard.inspection.source import defined_at, names_in
from trainguard.isolation.dry_run import Unavailable, internal_code
from trainguard.probes.model_dry_run import Subject
from trainguard.probes.steps import training_step
from trainguard.tracing.mode import Call, Listener, Trace

_DIVISIONS = ("div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__")
_PRODUCTS = ("mul", "mul_", "multiply", "__mul__", "__rmul__", "__imul__")
Scaling = tuple[bool, bool] | None
"""Whether the loss is a mean, and whether it accounts for accumulation. None if Trainer's step did not compute it."""


class AccumulationMonitor(Monitor):
    facts = (AccumulatedLoss,)

    def prepare(self) -> None:
        self._code: Any = None if self.trainer is None else self._custom_code()

    def batch(self, inputs: Any, batch: Batch) -> Any:
        trainer = self.trainer
        if self._code is None or (steps := trainer.args.gradient_accumulation_steps) == 1:
            return DONE
        if not optimizers.assumes_scaled_loss(trainer, counted="labels" in batch.columns):
            return DONE
        if self.run.traceable:
            optimizers.hook_compute_loss(self.patcher, trainer, self.contained(self._in_the_step))
        else:
            count = (batch.values["labels"].cpu() != IGNORE).sum() * steps if "labels" in batch.columns else None
            try:
                experiment = partial(_in_a_dry_run, copy_to(inputs), count, steps)
                self._report(self.run.dry_run.run(experiment, *self.run.dry_run.cheapest(batch), "tiny"), steps)
            except Unavailable as reason:
                self.skip(f"the loss cannot be computed in a dry run ({reason})", AccumulatedLoss)
        return DONE

    def _custom_code(self) -> Any | None:
        if code := user_method(self.trainer, "compute_loss"):
            return code
        if callable(self.trainer.compute_loss_func):
            return self.trainer.compute_loss_func
        return None if self.setup.model.stock else models.without_adapters(self.trainer.model).forward

    def _in_the_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.patcher.undo()
        trainer, count = self.trainer, kwargs.get("num_items_in_batch")
        steps = getattr(trainer, "current_gradient_accumulation_steps", trainer.args.gradient_accumulation_steps)
        if user_method(trainer, "training_step") and not in_stock_step():
            self._report(None, steps)
            return original(*args, **kwargs)
        if steps == 1 or not optimizers.assumes_scaled_loss(trainer, counted=count is not None):
            return original(*args, **kwargs)
        if not isinstance(count, torch.Tensor | None):
            self.skip("num_items_in_batch is not a tensor, so its use cannot be traced", AccumulatedLoss)
            return original(*args, **kwargs)
        with Trace(scaling := ScalingTrace(count, steps)) as trace:
            loss = original(*args, **kwargs)
        if trace.bug is not None:
            raise trace.bug
        if trace.met_compiled_code and not scaling.compensates:
            self.skip("a part of the pass is compiled, and may scale the loss itself", AccumulatedLoss)
        else:
            self._report((scaling.averages, scaling.compensates), steps)
        return loss

    def _report(self, seen: Scaling, steps: int) -> None:
        if seen is None:
            self.skip(
                "the custom training_step does not call Trainer's, and may scale the loss itself", AccumulatedLoss
            )
            return
        # Arithmetic on plain numbers does not show in a trace, but the attribute's name shows in the code.
        names = (name for code in (self._code, *custom_training_steps(self.trainer)) for name in names_in(code))
        compensates = seen[1] or any(name.endswith("gradient_accumulation_steps") for name in names)
        declaration = optimizers.scaling_declaration(self.trainer)
        self.emit(AccumulatedLoss(steps, seen[0], compensates, defined_at(self._code), declaration))


def _in_a_dry_run(inputs: Any, count: torch.Tensor | None, steps: int, subject: Subject) -> Scaling:
    if user_method(subject.trainer, "training_step"):
        return _in_a_dry_step(inputs, steps, subject)
    with torch.no_grad(), Trace(scaling := ScalingTrace(count, steps)) as trace:
        subject.loss(inputs, num_items_in_batch=count)
    if trace.bug is not None:
        raise trace.bug
    return scaling.averages, scaling.compensates


def _in_a_dry_step(inputs: Any, steps: int, subject: Subject) -> Scaling:
    traces: list[tuple[Trace, ScalingTrace]] = []

    def compute_loss(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        count = kwargs.get("num_items_in_batch")
        assumed = optimizers.assumes_scaled_loss(subject.trainer, counted=count is not None)
        if not (internal_code(in_stock_step)() and assumed and isinstance(count, torch.Tensor | None)):
            return original(*args, **kwargs)
        with Trace(scaling := ScalingTrace(count, steps)) as trace:
            traces.append((trace, scaling))
            return original(*args, **kwargs)

    with Patcher() as patcher:
        optimizers.hook_compute_loss(patcher, subject.trainer, compute_loss)
        training_step(subject, inputs)
    for trace, scaling in traces:
        if trace.bug is not None:
            raise trace.bug
        return scaling.averages, scaling.compensates
    return None


class ScalingTrace(Listener):
    """Watches one computation of the loss for any sign that it accounts for gradient accumulation."""

    def __init__(self, count: torch.Tensor | None, accumulation: int) -> None:
        self._count, self._accumulation = count, accumulation
        self.averages = self.compensates = False

    def after(self, call: Call) -> None:
        name, args, kwargs, result = call.name, call.args, call.kwargs, call.result
        if self._count is not None and any(value is self._count for value in (*args, *kwargs.values())):
            self.compensates = True
        if isinstance(result, torch.Tensor) and result.ndim == 0:
            numbers = [value for value in args if isinstance(value, int | float)]
            if name in _DIVISIONS:
                self.compensates |= self._accumulation in numbers
            elif name in _PRODUCTS:
                self.compensates |= 1 / self._accumulation in numbers
            mean = name in ("mean", "nanmean", *_DIVISIONS) or kwargs.get("reduction") in ("mean", "batchmean")
            self.averages |= mean and result.is_floating_point()
