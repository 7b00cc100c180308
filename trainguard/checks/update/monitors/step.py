"""Observes each optimizer step: its loss, its gradient norm, and what becomes of the weights."""

from collections.abc import Callable
from math import isfinite, nan
from statistics import mean
from threading import get_ident
from typing import Any

from torch import Tensor, as_tensor

from trainguard.checks.monitor import DONE, Monitor
from trainguard.checks.update.facts import (
    DroppedStep,
    GradientReach,
    Movements,
    NonfiniteStep,
    OpeningLoss,
    RoundedMovements,
    SkippedSteps,
    StepLosses,
)
from trainguard.checks.update.monitors.nonfinite import NonfiniteDiagnosis
from trainguard.checks.update.monitors.opening import OPENING_STEPS, expects_opening
from trainguard.checks.update.monitors.weights import WeightWatch
from trainguard.checks.update.readers import gradients
from trainguard.checks.update.readers.opening_loss import explain_opening
from trainguard.compat import optimizers
from trainguard.compat.deepspeed_ import MasterWeights, ZeroStep
from trainguard.compat.models import is_dtensor, is_sharded
from trainguard.compat.patcher import Patcher
from trainguard.compat.torch_.graph import backward_number
from trainguard.compat.torch_.host_copy import HostCopy, has_streams
from trainguard.compat.transformers_.trainer import custom_step_code
from trainguard.core.facts.batch import Batch
from trainguard.core.report_data import History

RECORDED_STEPS = 16
"""So many steps' losses are judged at once."""
_OF_WEIGHTS = (GradientReach, Movements, RoundedMovements)
_Step = tuple[int, float, float | None, tuple[int, ...]]  # Its number, loss, gradient norm and rows.


class StepMonitor(Monitor):
    """Makes the one read from the device that a step is allowed."""

    facts = (StepLosses, NonfiniteStep, SkippedSteps, DroppedStep, OpeningLoss, *_OF_WEIGHTS)
    live_only = "it needs a running optimizer"

    def prepare(self) -> None:
        self._history = self.reporter.report._data.losses = History()
        self._weights: WeightWatch | None = None
        self._zero: ZeroStep | None = None
        self._opening: list[float] | None = None
        self._skipped = 0
        self._was_unclipped = False
        self._clipping_thread: int | None = None
        self._clip_patcher = Patcher()
        self._latest: _Step = (0, 0.0, None, ())
        self._record: list[_Step] = []
        self._batches: list[Batch] = []
        self._losses: list[Tensor] = []
        self._earlier_losses: list[HostCopy] = []
        """Those of the step that Trainer has let go of, and that would otherwise add to the device's peak."""
        self._returned_norm: Any = None
        self._reading: tuple[list[float], float | None] | None = None

    def start(self) -> None:
        run = self.run
        self._parameters = gradients.trainable(run.model)
        self._own_parameters = set(map(id, run.model.parameters()))
        self._sharded = is_sharded(run.model)
        self._only_trainer_clips = not (self.trainer is None or self._sharded or custom_step_code(self.trainer))
        self._sees_gradients = not optimizers.updates_in_backward(run.accelerator, run.optimizer)
        if not self._sees_gradients and ZeroStep.fits(run.optimizer):
            self._zero = ZeroStep(run.optimizer, self._before_zero_update, self._before_zero_group)
            self._zero.install(self.patcher, self.contained)
        elif not self._sees_gradients:
            self.skip("the weights are updated inside the backward pass", NonfiniteStep, *_OF_WEIGHTS)
        if (self._sees_gradients or self._zero) and self.wants(*_OF_WEIGHTS):
            self._watch_weights()
        self._needs_common_norm = self._sharded and self._sees_gradients and not self._scaled
        self._needs_common_norm &= self.wants(NonfiniteStep)
        run.sync.local_flags.unclipped = self._needs_common_norm  # Until a step has shown that it clips.
        self._nonfinite = NonfiniteDiagnosis(run, self.reporter, self._zero)
        self._opening = [] if not self.setup.custom_loss and expects_opening(self) else None

    def _watch_weights(self) -> None:
        run = self.run
        if self._zero is not None and MasterWeights.fits(run.optimizer):
            self._weights = WeightWatch(run, self.reporter, self._parameters, MasterWeights(run.optimizer))
        elif self._zero is not None:
            self.skip("this kind of ZeRO does not update all its master weights within the step", *_OF_WEIGHTS)
        elif not self._sharded or any(map(is_dtensor, run.model.parameters())):
            self._weights = WeightWatch(run, self.reporter, self._parameters)
        else:
            self.skip("the parameters are flattened and sharded", *_OF_WEIGHTS)

    def epoch(self) -> None:
        if self.setup.plain_loop:  # It calls torch's clipping itself.
            self._clipping_thread = get_ident()
        if self._sees_gradients:
            if not self.setup.plain_loop:
                self._clip_patcher.wrap(self.run.accelerator, "clip_grad_norm_", self.contained(self._clip))
            if self.trainer is not None:
                self._clip_patcher.wrap(self.trainer, optimizers.MIXED_MESH_NORM, self.contained(self._clip))
            optimizers.hook_clipping(self.patcher, self.contained(self._before_scaling))

    def pause(self) -> None:
        self._judge_record()
        if self._zero is None:
            self.close()
            self.patcher, self._clip_patcher = Patcher(), Patcher()

    def forward(self, batch: Batch) -> Any:
        return DONE if self._weights is None else self._weights.forward()

    def loss(self, loss: Any, batch: Batch) -> None:
        if self._weights is not None:
            self._weights.hooks.close()
        value = loss.data if type(loss) is Tensor else optimizers.local(as_tensor(loss))
        if self._losses and has_streams(self._losses[0]):
            self._earlier_losses.append(HostCopy(self._losses.pop(0)))
        self._losses.append(value.sum() if value.ndim else value)
        self._batches.append(batch)
        self._returned_norm = self._reading = self._nonfinite.before_clipping = None

    def before_update(self) -> None:
        if not self._losses:
            return
        losses, norm = self._reading or self._read(self._norm())
        if self._needs_common_norm:
            norm = self._agreed(norm)
        batches, self._batches, self._losses, self._earlier_losses = self._batches, [], [], []
        self._reading = self._returned_norm = None
        # Trainer has divided each loss for accumulation by now; a plain loop leaves that to `backward`.
        loss = sum(losses) / (len(losses) if self.trainer is None else 1)
        step, finite_norm = self.reporter.step or 0, norm is None or isfinite(norm)
        rows = batches[0].rows if len(batches) == 1 else tuple(row for batch in batches for row in batch.rows)
        self._latest = step, loss, norm, rows
        self._record.append(self._latest)
        finite = finite_norm and isfinite(loss)
        if not finite or step % RECORDED_STEPS == 0 or len(self._record) == RECORDED_STEPS:
            self._judge_record()
        if not finite and (
            self._zero.applies if self._zero else self._sees_gradients and (finite_norm or not self._scaled)
        ):
            self._nonfinite.explain(batches, losses, loss, norm)
        if self._opening is not None:
            self._note_opening(self._opening, batches[-1])
        if self._weights is not None and finite_norm and (self._zero is None or norm is not None):
            self._weights.before_update(norm)
        if self._zero is not None:
            self._zero.clear()

    def after_update(self) -> Any:
        if self._scaled or self._zero is not None:
            _, _, norm, rows = self._latest
            # A fused optimizer skips inside its kernel, where accelerate does not see it.
            skipped = not isfinite(norm or 0) or getattr(self.run.optimizer, "step_was_skipped", False)
            self._skipped = self._skipped + 1 if skipped else 0
            if skipped and self._zero is not None and not self._zero.scales_loss:
                self._report_dropped()
            elif skipped:
                self.emit(SkippedSteps(self._skipped, rows))
        if self._nonfinite.left_to_optimizer is not None:
            self._nonfinite.check_weights()
        if self._weights is not None:
            self._weights.after_update()
            if self._weights.done:
                self._weights = None
        return None if self._scaled or self._zero or self._weights or self._nonfinite.own_optimizer else DONE

    def end(self) -> None:
        self._judge_record()
        if self._weights is not None:
            self._weights.end()

    def close(self) -> None:
        self._judge_record()
        self.patcher.undo()
        self._clip_patcher.undo()
        if self._weights is not None:
            self._weights.close()

    @property
    def _scaled(self) -> bool:
        """A plain loop's scaler is known only from its first pass on."""
        return (scaler := getattr(self.run.accelerator, "scaler", None)) is not None and scaler.is_enabled()

    def _judge_record(self) -> None:
        record, self._record = self._record, []
        if not record:
            return
        self._history.extend([entry[:3] for entry in record])
        self.reporter.checked(NonfiniteStep)
        self.emit(StepLosses([(step, loss, rows) for step, loss, norm, rows in record if isfinite(loss + (norm or 0))]))

    def _report_dropped(self) -> None:
        """All ranks skip together. Only those whose own loss was not finite are named, if there are any."""
        _, loss, _, rows = self._latest
        sound = self.run.sync.gather("dropped step", isfinite(loss)) or ()
        if all(sound) or not isfinite(loss):
            self.emit(DroppedStep(loss, rows))

    def _agreed(self, norm: float | None) -> float | None:
        """Unclipped shards have no common norm, and a rank whose own are sound would update them."""
        unclipped = self._reading is None and self._returned_norm is None
        self.run.sync.local_flags.unclipped = self._was_unclipped = self._was_unclipped or unclipped
        own = unclipped and not isfinite(norm or 0) and bool(gradients.nonfinite_gradients(self._parameters))
        return nan if self.run.sync.vote_before_update(nonfinite=own) else norm

    def _before_zero_update(self) -> None:
        with self.reporter.catch_internal(NonfiniteStep):
            self.before_update()
        if self.reporter.pending.fatal:
            self.run.sync.raise_without_sync()

    def _before_zero_group(self) -> None:
        if self._weights is not None:
            self._weights.before_group()

    def _clip(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._clipping_thread = get_ident()
        try:
            norm = original(*args, **kwargs)
        finally:
            self._clipping_thread = None
        if self._reading is None and isinstance(norm, Tensor) and self.trainer is not None:
            self._returned_norm = norm
        elif self._reading is not None and self._only_trainer_clips:
            self._clip_patcher.undo()  # The scaling tells the norm, and in this thread it is always this step's.
            self._clipping_thread = get_ident()
        return norm

    def _before_scaling(
        self, scale: Callable[..., Any], parameters: Any, max_norm: Any, total_norm: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """torch has the norm, and is about to spread any NaN to all the gradients."""
        if self._clipping_thread == get_ident():
            try:
                if type(norm := total_norm) is not Tensor and is_dtensor(norm):
                    norm = optimizers.local(total_norm := optimizers.replicated(norm))
                if self._losses and self._reading is None and type(norm) is Tensor and self._covers(parameters):
                    _, value = self._reading = self._read(norm)
                    if value is not None and not (isfinite(value) or self._scaled or self._nonfinite.reported):
                        self._nonfinite.before_clipping = gradients.nonfinite_gradients(self._parameters)
            except Exception as error:
                self.reporter.failed(error, NonfiniteStep)
        return scale(parameters, max_norm, total_norm, *args, **kwargs)

    def _covers(self, clipped: Any) -> bool:
        """A loop may clip only a part of the model, or another model. A hook may clip before all gradients are in."""
        if not (type(clipped) is list and clipped and id(clipped[0]) in self._own_parameters) or backward_number() >= 0:
            return False
        everything = self._parameters
        return len(clipped) >= len(everything) or len(clipped) >= sum(p.grad is not None for _, p in everything)

    def _norm(self) -> Tensor | None:
        if self._zero is not None:
            return None
        if self._returned_norm is not None:
            return gradients.shared_norm(self._returned_norm, self._parameters)
        return gradients.local_norm(self._parameters) if self._sees_gradients else None

    def _read(self, norm: Tensor | None) -> tuple[list[float], float | None]:
        scalars = self._losses if norm is None else [*self._losses, norm]
        samples = None if self._weights is None else self._weights.samples.unread()
        values = gradients.read_together(scalars, samples)
        if self._weights is not None and samples is not None:
            self._weights.samples.add(values[len(scalars) :])
        losses = values[: len(self._losses)]
        if self._earlier_losses:
            losses[:0] = [copy.get().item() for copy in self._earlier_losses]
        if self._zero is not None:
            return losses, self._zero.norm()
        return losses, None if norm is None else values[len(self._losses)]

    def _note_opening(self, losses: list[float], batch: Batch) -> None:
        step, loss, _, rows = self._latest
        losses.append(loss)
        if step != len(losses) or "labels" not in batch.columns:
            self._opening = None
        elif step == OPENING_STEPS:
            self._opening = None
            # Trainer weighs each rank's loss by its share of the targets, so only their mean is a cross-entropy.
            means = tuple(map(mean, zip(*self.run.sync.gather("opening", losses) or [losses], strict=True)))
            if all(map(isfinite, means)):
                self.emit(explain_opening(OpeningLoss(means, rows), self.run.model, self.setup))
