"""Checks a Trainer's usual steps without the bookkeeping of `Guard`, which on a small step costs more than the checks.

A *usual* step has one batch, in a single process, while all monitors can wait. It gets every check that is made in each
step: of its batch, its loss, its gradient norm and its learning rate. Nothing is reported from here. As soon as a step
turns out not to be usual, `hand_over` replays it to the `Guard`, which then handles it like any other.
"""

from collections.abc import Callable
from math import isfinite
from time import monotonic
from typing import Any

from torch import Tensor

from trainguard.batches.collate import CollatedBatch
from trainguard.checks.update.readers.gradients import read_together
from trainguard.compat import optimizers
from trainguard.runtime.guard import Guard, Method


class UsualSteps:
    """Its methods wrap the same calls as those of `Guard`, to which they pass every other step."""

    def __init__(self, guard: Guard, check_unseen: Callable[[Any], None]) -> None:
        self._guard, self._check_unseen = guard, check_unseen
        self._reporter, self._checker, self._monitors = guard.reporter, guard.checker, guard.monitors
        self._pending = guard.reporter.pending
        self._optimizer = optimizers.innermost(guard.run.optimizer)
        self._is_possible = not (guard.sync.ranks.size > 1 or guard.tracer.cloner or guard.checker.has_user_rules)
        self.current: CollatedBatch | None = None
        """The batch of the usual step that is under way. The attributes below say how far that step has come."""
        self._number = 0
        self._rows: tuple[int, ...] = ()
        self._began = False
        self._loss: Tensor | None = None
        self._values: list[float] | None = None
        guard.receive_step = self.hand_over

    def close(self) -> None:
        """Breaks the reference cycles with the guard."""
        self._guard.receive_step, self._guard.run.on_gradient_norm = tuple, None

    def takes(self, collated: CollatedBatch, number: int) -> bool:
        """Begins step `number` and returns True, if its only batch resembles an earlier, valid one."""
        reporter, monitors, batch = self._reporter, self._monitors, collated.batch
        if collated.facts or batch is None or self._pending.new or monotonic() >= reporter.saver.due:
            return False
        try:
            if not (batch.columns and self._checker.plans.passes(batch)):
                return False
            self._checker.count(collated.inputs, batch)
        except Exception as error:
            reporter.failed(error, "batch")
            return False
        monitors.usual_steps_left -= 1
        monitors.batches = batch.number = monitors.batches + 1
        reporter.step = self._number = number
        self.current, self._rows, batch.sampled = collated, batch.rows, False
        return True

    def run_step(self, step: Method, /, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        guard, collated = self._guard, self.current
        if collated is None or self._began or inputs is not collated.inputs:
            if collated is not None:
                self.hand_over()
            return guard.run_step(self._check_unseen, step, model, inputs, *args, **kwargs)
        self._began = guard.in_step = True
        try:
            result = step(model, inputs, *args, **kwargs)
        except BaseException as error:
            self.hand_over()
            guard.fail(error)
            raise
        guard.in_step = False
        if self._loss is None:
            self.hand_over()
            guard.end_forward()
        return result

    def backward(self, original: Method, loss: Any, **kwargs: Any) -> Any:
        if self._began:
            if self._loss is None and type(loss) is Tensor and not (loss.ndim or self._pending.fatal):
                self._loss = loss.data
                return original(loss, **kwargs)
            self.hand_over()
        return self._guard.backward(original, loss, **kwargs)

    def before_update(self) -> None:
        if (
            (values := self._values) is not None
            and type(rate := self._optimizer.param_groups[0].get("lr")) is float
            and rate
            and not (self._pending.new or self._pending.fatal)
        ):
            self._monitors.usual_steps.append((self._number, values[0], values[1], self._rows, rate))
            self.current, self._began, self._loss, self._values = None, False, None, None
            return
        if self.current is not None:
            self.hand_over()
        self._guard.before_update()
        if self._is_possible and not self._guard.tracer.attention.is_installed:
            try:
                self._monitors.allow_usual_steps()
                self._guard.run.on_gradient_norm = self._read if self._monitors.usual_steps_left else None
            except Exception as error:
                self._is_possible = False
                self._reporter.failed(error, "update")

    def hand_over(self) -> None:
        """Brings the guard to where the current step is, if that is a usual one. The next step is the guard's too."""
        self._monitors.usual_steps_left = 0
        if (collated := self.current) is None:
            return
        guard, began, loss, values = self._guard, self._began, self._loss, self._values
        in_step = guard.in_step
        self.current, self._began, self._loss, self._values = None, False, None, None
        guard.expect(collated)
        with self._reporter.at(self._number, "train"):
            if began:
                guard.begin(collated.inputs)
            if loss is not None:
                guard.tracer.abort()  # The forward pass is over, and had no trace to conclude.
                self._monitors.send("loss", loss, guard.batch)
            if values is not None:
                self._monitors.send("clipped", *values)
        guard.in_step = in_step

    def _read(self, norm: Any) -> bool:
        """Clipping has computed the norm. True if the step is still usual, so that no monitor needs to read it."""
        if self._loss is None:
            return False
        if type(norm) is Tensor and self._values is None and not self._guard.in_step:
            values = read_together([self._loss, norm])
            if isfinite(values[0] + values[1]):
                self._values = values
                return True
        self.hand_over()
        return False
