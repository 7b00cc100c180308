"""Takes the gradient norm from gradient clipping, which computes it anyway."""

from collections.abc import Callable
from functools import partial
from math import isfinite
from threading import get_ident
from typing import Any

from torch import Tensor

from trainguard.checks.monitor import Monitor, Run
from trainguard.checks.update.facts.nonfinite import NonfiniteStep
from trainguard.checks.update.readers.gradients import NamedParameters
from trainguard.compat import optimizers
from trainguard.compat.models import is_dtensor, is_sharded
from trainguard.compat.patcher import Patcher
from trainguard.compat.torch_.graph import backward_number
from trainguard.compat.transformers_.trainer import custom_step_code
from trainguard.engine.reporter import Reporter

StepValues = tuple[list[float], float | None]
"""The loss of each batch of a step, and the step's gradient norm."""
Read = Callable[[Tensor], StepValues]


class ClippingWatch:
    """Only its patches refer to the monitor, so that no reference cycle keeps the model alive after `uninstall`."""

    def __init__(self, run: Run, reporter: Reporter) -> None:
        self._run, self._reporter = run, reporter
        self._call_patcher, self._scaling_patcher = Patcher(), Patcher()
        self._clipping_thread: int | None = None
        self.has_losses = False
        """Whether the current step has losses to read."""
        self.values: StepValues | None = None
        """What `read` returned in the current step."""
        self.returned_norm: Any = None
        """What Trainer's clipping returned, if the norm could not be read before the scaling."""
        self.reads_every_step = False
        """Whether Trainer's own step is known to pass the norm of the whole model through the scaling hook."""

    def start(self, parameters: NamedParameters) -> None:
        model, trainer = self._run.model, self._run.trainer
        self._parameters, self._model_ids = parameters, set(map(id, model.parameters()))
        self._only_trainer_clips = not (trainer is None or is_sharded(model) or custom_step_code(trainer))

    def install(self, monitor: Monitor, read: Read, on_nonfinite: Callable[[], None]) -> None:
        """Calls `read(norm)` before clipping scales the gradients, then `on_nonfinite()` if the norm is not finite."""
        if self._reporter.setup.plain_loop:  # It calls torch's clipping itself.
            self._clipping_thread = get_ident()
        elif self._call_patcher.is_on:
            around = monitor.contained(self._around_clipping)
            optimizers.hook_clipping_calls(self._call_patcher, self._run.accelerator, self._run.trainer, around)
        optimizers.hook_clipping(self._scaling_patcher, partial(self._before_scaling, read, on_nonfinite))

    def uninstall(self) -> None:
        self._scaling_patcher.undo()
        self._call_patcher.undo()
        self._call_patcher, self._scaling_patcher = Patcher(), Patcher()
        self.reads_every_step = False

    def _around_clipping(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._clipping_thread = get_ident()
        try:
            norm = original(*args, **kwargs)
        finally:
            self._clipping_thread = None
        if self.values is None and isinstance(norm, Tensor) and self._run.trainer is not None:
            self.returned_norm = norm
        elif self.values is not None and self._only_trainer_clips:
            # The scaling hook already provides the norm, and in this thread it always belongs to the current step.
            self._call_patcher.undo()
            self._clipping_thread, self.reads_every_step = get_ident(), True
        return norm

    def _before_scaling(
        self,
        read: Read,
        on_nonfinite: Callable[[], None],
        scale: Callable[..., Any],
        parameters: Any,
        max_norm: Any,
        total_norm: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """torch has computed the norm, and is about to spread any NaN to all the gradients.

        It runs in every step, so it catches its own bugs, which is cheaper than `Monitor.contained`.
        """
        if self._clipping_thread == get_ident():
            try:
                if (on_norm := self._run.on_gradient_norm) is None or not on_norm(total_norm):
                    if type(norm := total_norm) is not Tensor and is_dtensor(norm):
                        norm = optimizers.local(total_norm := optimizers.replicated(norm))
                    is_unread = self.has_losses and self.values is None
                    if is_unread and type(norm) is Tensor and self._covers_model(parameters):
                        _, value = self.values = read(norm)
                        if value is not None and not isfinite(value):
                            on_nonfinite()
            except Exception as error:
                self._reporter.failed(error, NonfiniteStep)
        return scale(parameters, max_norm, total_norm, *args, **kwargs)

    def _covers_model(self, clipped: Any) -> bool:
        """A loop may clip only a part of the model, or another model. A hook may clip before all gradients exist."""
        if not (type(clipped) is list and clipped and id(clipped[0]) in self._model_ids) or backward_number() >= 0:
            return False
        everything = self._parameters
        return len(clipped) >= len(everything) or len(clipped) >= sum(p.grad is not None for _, p in everything)
