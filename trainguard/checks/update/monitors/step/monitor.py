"""Reads the loss and the gradient norm of each optimizer step, and passes them on in a fixed order."""

from math import isfinite
from typing import Any

from torch import Tensor, as_tensor

from trainguard.checks.monitor import DONE, Monitor, UsualStep
from trainguard.checks.results.facts.outcome import Measured
from trainguard.checks.update.facts.losses import FirstLosses, LossHistory, StepLosses
from trainguard.checks.update.facts.nonfinite import DroppedStep, NonfiniteStep, SkippedSteps
from trainguard.checks.update.monitors.step.clipping import ClippingWatch, StepValues
from trainguard.checks.update.monitors.step.first_losses import FirstLossWatch, watch_first_losses
from trainguard.checks.update.monitors.step.loss_log import JUDGED_TOGETHER, LossLog, Step
from trainguard.checks.update.monitors.step.nonfinite import NonfiniteDiagnosis
from trainguard.checks.update.monitors.step.sharded_norm import ShardedNormVote
from trainguard.checks.update.monitors.step.skipped_steps import SkippedStepWatch
from trainguard.checks.update.monitors.step.weights import WEIGHT_FACTS, WeightWatch, watch_weights
from trainguard.checks.update.readers import gradients
from trainguard.compat import optimizers
from trainguard.compat.deepspeed_ import ZeroStep
from trainguard.compat.models import is_sharded
from trainguard.compat.torch_.host_copy import HostCopy, has_streams
from trainguard.core.facts.batch import Batch


class StepMonitor(Monitor):
    """Makes the one read from the device that a step is allowed.

    A usual step sets and tests the attributes of the helpers directly, as each call of a method would cost a frame.
    Some helpers communicate between ranks, so the order of the calls must be the same on every rank.
    """

    facts = (StepLosses, LossHistory, FirstLosses, NonfiniteStep, SkippedSteps, DroppedStep, *WEIGHT_FACTS, Measured)
    live_only = "it needs real training steps"
    gathers = ("opening", "dropped step", "movements")

    def prepare(self) -> None:
        self._log = LossLog(self.reporter)
        self._clipping = ClippingWatch(self.run, self.reporter)
        self._zero: ZeroStep | None = None
        self._weights: WeightWatch | None = None
        self._first_losses: FirstLossWatch | None = None
        self._latest: Step = (0, 0.0, None, ())
        self._batches: list[Batch] = []
        self._losses: list[Tensor] = []
        self._earlier_losses: list[HostCopy] = []
        """The step's losses that Trainer has freed. On the device, they would add to its peak memory."""

    def start(self) -> None:
        run = self.run
        self._parameters = gradients.trainable(run.model)
        self._clipping.start(self._parameters)
        self._sees_gradients = not optimizers.updates_in_backward(run.accelerator, run.optimizer)
        if not self._sees_gradients and ZeroStep.fits(run.optimizer):
            self._zero = ZeroStep(run.optimizer, self._before_zero_update, self._before_zero_group)
            self._zero.install(self.patcher, self.contained)
        elif not self._sees_gradients:
            self.skip("the weights are updated inside the backward pass", NonfiniteStep, *WEIGHT_FACTS)
        if self._sees_gradients or self._zero:
            self._weights = watch_weights(run, self.reporter, self._parameters, under_zero=self._zero is not None)
        votes = is_sharded(run.model) and self._sees_gradients and not gradients.has_scaler(run.accelerator)
        self._norm_vote = ShardedNormVote(run.sync, self._parameters, needed=votes and self.wants(NonfiniteStep))
        self._nonfinite = NonfiniteDiagnosis(run, self.reporter, self._zero)
        self._skips = SkippedStepWatch(run, self.reporter, self._zero)
        with self.reporter.catch_internal(FirstLosses):
            self._first_losses = watch_first_losses(run, self.reporter)

    def epoch(self) -> None:
        if self._sees_gradients:
            self._clipping.install(self, self._read, self._before_nonfinite_clipping)

    def forward(self, batch: Batch) -> Any:
        if self._first_losses is not None:
            self._first_losses.before_forward()
        if self._weights is not None:
            self._weights.before_forward()
        return None if self._first_losses or self._weights else DONE

    def loss(self, loss: Any, batch: Batch) -> None:
        if self._first_losses is not None:
            self._first_losses.after_forward(loss, batch)
        if self._weights is not None:
            self._weights.hooks.close()
        value = loss.data if type(loss) is Tensor else optimizers.local(as_tensor(loss))
        if self._losses and has_streams(self._losses[0]):
            self._earlier_losses.append(HostCopy(self._losses.pop(0)))
        self._losses.append(value.sum() if value.ndim else value)
        self._batches.append(batch)
        self._clipping.has_losses = True
        self._clipping.returned_norm = self._clipping.values = self._nonfinite.before_clipping = None

    def before_update(self) -> None:
        if not self._losses:
            return
        clipping, zero = self._clipping, self._zero
        losses, norm = clipping.values or self._read(self._norm())
        if self._norm_vote.needed:
            clipped = clipping.values is not None or clipping.returned_norm is not None
            norm = self._norm_vote.agree(norm, clipped=clipped)
        batches, self._batches, self._losses, self._earlier_losses = self._batches, [], [], []
        clipping.has_losses, clipping.values, clipping.returned_norm = False, None, None
        # By now Trainer has divided each loss for accumulation. A custom loop leaves that to `backward`.
        loss = sum(losses) / (len(losses) if self.trainer is None else 1)
        step, finite_norm = self.reporter.step or 0, norm is None or isfinite(norm)
        rows = batches[0].rows if len(batches) == 1 else tuple(row for batch in batches for row in batch.rows)
        self._latest = step, loss, norm, rows
        self._log.pending.append(self._latest)
        finite = finite_norm and isfinite(loss)
        if not finite or step % JUDGED_TOGETHER == 0 or len(self._log.pending) == JUDGED_TOGETHER:
            self._log.flush()
        if not finite and self._will_be_applied(finite_norm=finite_norm):
            self._nonfinite.explain(batches, losses, loss, norm)
        if self._first_losses is not None:
            self._first_losses.before_update(self._latest, batches[-1])
            if self._first_losses.done:
                self._first_losses = None
        if self._weights is not None and finite_norm and (zero is None or norm is not None):
            self._weights.before_update(norm)
        if zero is not None:
            zero.clear()

    def after_update(self) -> Any:
        may_skip = self._zero is not None or gradients.has_scaler(self.run.accelerator)
        if may_skip:
            self._skips.after_update(self._latest)
        if self._nonfinite.left_to_optimizer is not None:
            self._nonfinite.check_weights()
        if self._weights is not None:
            self._weights.after_update()
            if self._weights.done:
                self._weights = None
        return None if may_skip or self._weights or self._nonfinite.custom_optimizer else DONE

    def can_wait(self) -> int:
        if self._first_losses or self._weights or self._zero or not self._clipping.reads_every_step:
            return 0
        return JUDGED_TOGETHER - 1 - max(self._latest[0] % JUDGED_TOGETHER, len(self._log.pending))

    def catch_up(self, steps: list[UsualStep]) -> None:
        self._log.pending += [step[:4] for step in steps]

    def clipped(self, loss: float, norm: float) -> None:
        self._clipping.values = [loss], norm

    def saved(self) -> None:
        self._log.flush()

    def pause(self) -> None:
        self._log.flush()
        if self._zero is None:
            self.close()

    def end(self) -> None:
        self._log.flush()
        if self._weights is not None:
            self._weights.end()
        self._log.emit_history()

    def close(self) -> None:
        self._log.flush()
        self._clipping.uninstall()
        if self._first_losses is not None:
            self._first_losses.close()
        if self._weights is not None:
            self._weights.close()

    def _norm(self) -> Tensor | None:
        """For a step whose values were not read during clipping. ZeRO keeps its norms itself."""
        if self._zero is not None:
            return None
        if self._clipping.returned_norm is not None:
            return gradients.shared_norm(self._clipping.returned_norm, self._parameters)
        return gradients.local_norm(self._parameters) if self._sees_gradients else None

    def _read(self, norm: Tensor | None) -> StepValues:
        """Reads the losses, the norm and any weight samples of the previous update together."""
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

    def _will_be_applied(self, *, finite_norm: bool) -> bool:
        if self._zero is not None:
            return self._zero.applies
        return self._sees_gradients and (finite_norm or not gradients.has_scaler(self.run.accelerator))

    def _before_nonfinite_clipping(self) -> None:
        self._nonfinite.note_gradients()

    def _before_zero_update(self) -> None:
        with self.reporter.catch_internal(NonfiniteStep):
            self.before_update()
        if self.reporter.pending.fatal:
            self.run.sync.raise_without_sync()

    def _before_zero_group(self) -> None:
        if self._weights is not None:
            self._weights.before_group()
