"""The part of `LoopHooks` that follows a loop from its loss to its update: `backward` and `optimizer.step`."""

import os
import sys
import threading
from contextlib import ExitStack, nullcontext
from functools import partial, wraps
from itertools import count
from typing import Any

import torch

from trainguard.compat import accelerate_
from trainguard.compat.no_accelerator import NoAccelerator
from trainguard.compat.patcher import Patcher
from trainguard.compat.torch_ import loop_patches
from trainguard.compat.torch_.graph import backward_number, may_reach_weights
from trainguard.compat.torch_.scaling import LossScaling
from trainguard.runtime.guard import Guard, Method
from trainguard.runtime.loop_failure import LoopFailure


class UpdateHooks:
    def __init__(self, guard: Guard) -> None:
        self.guard, self.run, self.backward_passes = guard, guard.run, 0
        self._in_backward = self._step_has_closure = False
        self._passes_at_update = 0
        self._scaling: LossScaling | None = None
        """Present while a loop without an accelerator is open."""
        self._owner = os.getpid(), threading.get_ident()
        self.failure = LoopFailure(guard)
        self.traced_evaluation: ExitStack | None = None
        """Restores the training step, once the loss of a traced evaluation batch has been computed."""

    def is_in_the_loop(self) -> bool:
        """False in a dry run, a loader's worker, another thread, and a recomputation for gradient checkpointing."""
        return (os.getpid(), threading.get_ident()) == self._owner and backward_number() < 0

    def end_forward(self) -> None:
        """The loop has computed the loss of its latest batch, or will not."""
        restore, self.traced_evaluation = self.traced_evaluation, None
        with restore or nullcontext():
            self.guard.end_forward()

    def abort(self) -> None:
        self.guard.abort()
        self.failure.before_backward = False
        if self.traced_evaluation is not None:
            self.end_forward()

    def _install(self, installed: ExitStack) -> None:
        run = self.run
        patcher, self._owner = installed.enter_context(Patcher()), (os.getpid(), threading.get_ident())
        if isinstance(run.accelerator, NoAccelerator):
            self._scaling = LossScaling(patcher, partial(setattr, run.accelerator, "scaler"), self._scaler_step)
        else:
            accelerate_.wrap_backward(patcher, run.accelerator, self._backward)
        loop_patches.wrap_tensor_backward(patcher, self._tensor_backward)
        loop_patches.hook_optimizer_step(installed, run.optimizer, self._before_step, self._after_step)

    def _diagnosing(self, call: Method, /, *args: Any, **kwargs: Any) -> Any:
        """A loader's iterator never receives an exception of the loop's body, so it is caught where it is raised."""
        try:
            return call(*args, **kwargs)
        except Exception as error:
            self.guard.fail(error)
            raise

    def _backward(self, original: Method, loss: Any, *args: Any, **kwargs: Any) -> Any:
        guard = self.guard
        if self.traced_evaluation is not None:
            self.end_forward()
        guard.in_step = self._in_backward = True  # The loop may have caught an exception and tried again.
        self.failure.before_backward = False
        self.backward_passes += 1
        try:
            return self._diagnosing(guard.backward, lambda loss: original(loss, *args, **kwargs), loss)
        finally:
            self._in_backward = False

    def _tensor_backward(self, original: Method, loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """The loop calls `loss.backward()` directly. A call with arguments may not be for an update, and is ignored."""
        guard = self.guard
        if self.traced_evaluation is not None and self.is_in_the_loop():
            self.end_forward()
        is_plain = not (args or kwargs.keys() - {"retain_graph"}) and guard.reporter.split == "train"
        if self._in_backward or not (is_plain and guard.in_step and self.is_in_the_loop()):
            return original(loss, *args, **kwargs)
        if not may_reach_weights(loss, ()):  # As in gradient caching, where the model's backward pass comes later.
            return original(loss, *args, **kwargs)
        if self._scaling is not None:
            unscaled = loss
            with guard.reporter.catch_internal("update"):
                unscaled = self._scaling.unscaled(loss)
            return self._backward(lambda _: original(loss, **kwargs), unscaled)
        # In `accelerator.backward(model(...).loss)`, the method may be looked up before the guard has wrapped it.
        if not str(sys._getframe(2).f_globals.get("__name__")).startswith("accelerate."):
            guard.monitors.send("bare_backward")
        return self._backward(original, loss, **kwargs)

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`args` begins with the optimizer. Returns new arguments if the gradients are yet to come from a closure."""
        guard = self.guard
        if self.traced_evaluation is not None:
            self.end_forward()
        closure = args[1] if len(args) == 2 else kwargs.get("closure")
        updates = guard.run.accelerator.sync_gradients
        self._step_has_closure = updates and callable(closure) and self.backward_passes == self._passes_at_update
        if self._step_has_closure:
            checked = self._checking_gradients(closure)
            return ((args[0], checked), kwargs) if len(args) == 2 else (args, kwargs | {"closure": checked})
        self.failure.before_backward = False
        guard.end_forward()
        if updates:
            guard.before_update()
        return None

    def _after_step(self, *hook_arguments: Any) -> None:
        guard = self.guard
        if self._step_has_closure:
            guard.in_step = True
        if guard.run.accelerator.sync_gradients:
            guard.monitors.send("after_update")
            self.run.updates, self._passes_at_update = self.run.updates + 1, self.backward_passes
            if self.failure.findings:
                self.failure.drop_findings()

    def _checking_gradients(self, closure: Any) -> Method:
        """The closure's first call computes the step's gradients. Further calls, as in L-BFGS, are not checked."""
        guard, calls = self.guard, count()

        @wraps(closure)
        def checked(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            if not next(calls):
                guard.end_forward()
                guard.before_update()
                guard.in_step = False
            return loss

        return checked

    def _scaler_step(self, original: Method, scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """After an overflow, `GradScaler` skips the optimizer. That counts as a step, as it does under accelerate."""
        updates, result = self.run.updates, original(scaler, optimizer, *args, **kwargs)
        if optimizer is self.run.optimizer and self.run.updates == updates and self.is_in_the_loop():
            self._before_step(optimizer, (optimizer,), {})
            self._after_step()
        return result
