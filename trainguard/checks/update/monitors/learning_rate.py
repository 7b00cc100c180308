"""Observes the learning rate: its planned values where they can be known, and its value in each step."""

from collections.abc import Callable
from math import ceil
from typing import Any

from trainguard.checks.monitor import DONE, Monitor, UsualStep
from trainguard.checks.update.facts.schedule import PlannedLearningRates, ZeroLearningRate
from trainguard.checks.update.readers.gradients import highest_learning_rate, trainable
from trainguard.checks.update.readers.weight_samples import WeightSamples
from trainguard.compat import optimizers
from trainguard.compat.ownership import user_method, user_optimizer_code
from trainguard.core.report_data import History, Point

PLANNED_POINTS = 200
FOLLOWED_STEPS = 3
_SAMPLED_TENSORS = 8
_RECORDED_STEPS = 16
_ONLY_LIVE = "the schedule is only known once the run uses it"


class LearningRateMonitor(Monitor):
    facts = (PlannedLearningRates, ZeroLearningRate)

    def prepare(self) -> None:
        self._planned: int | None = None
        self._zeros = self._updates = 0
        self._history = self.reporter.report._data.rates = History()
        self._rates: list[Point] = []
        self._optimizer = optimizers.innermost(self.run.optimizer)
        self._weights: WeightSamples | None = None
        # Custom code may set the learning rate itself, so the plan counts only once the first steps have followed it.
        self._plan_update = 1 if self.setup.custom_update is None else FOLLOWED_STEPS

    def preflight(self) -> None:
        if (trainer := self.trainer) is None:
            self.reporter.leave_to_run(_ONLY_LIVE, PlannedLearningRates)
            return
        scheduler = optimizers.given_scheduler(trainer)
        custom = user_method(trainer, "create_optimizer", "create_scheduler", "create_optimizer_and_scheduler")
        if user_optimizer_code(trainer.optimizer) or self._updated_by_hooks():
            known = False
        elif scheduler is not None:
            known = self._plan(scheduler, self.setup.hyperparameters.steps)
        elif known := not custom and not trainer.optimizer_cls_and_kwargs and not trainer.args.deepspeed:
            # The schedule that Trainer builds spans the run, so only the base learning rate can be wrong.
            base = trainer.args.learning_rate
            if (optimizer := trainer.optimizer) is not None:
                base = highest_learning_rate(optimizer, "initial_lr") or highest_learning_rate(optimizer)
            if base == 0:
                self.emit(PlannedLearningRates(self.setup.hyperparameters.steps or 0, ((1, 0.0),), 0.0))
        if known:
            self.reporter.checked(PlannedLearningRates)
        else:
            self.reporter.leave_to_run(_ONLY_LIVE, PlannedLearningRates)

    def before_update(self) -> Any:
        self._updates += 1
        if self._updates == 1:
            if self._updated_by_hooks():
                self.skip("the weights are updated inside the backward pass", *self.facts)
                return DONE
            self.emit(ZeroLearningRate(0, None))
        if self._weights is not None:
            self._weights.after()
            outcomes, self._weights = self._weights.unread(), None
            if outcomes is not None and outcomes.max().item() == 1:
                self._count_zero()
        if self._updates <= self._plan_update and (trainer := self.trainer) is not None:
            self._planned = trainer.state.max_steps
            self._plan_update = min(self._plan_update, self._planned)
            if self._updates == self._plan_update and not user_optimizer_code(self.run.optimizer):
                self._plan(trainer.lr_scheduler, self._planned, highest_learning_rate(self.run.optimizer))
        if len(self._rates) >= _RECORDED_STEPS:
            self.pause()
        for group in (groups := getattr(self._optimizer, "param_groups", ())):
            if not isinstance(rate := group.get("lr"), (float, int)):
                return None
            if rate:
                self._rates.append((self.reporter.step or 0, rate))
                return None
        self._rates += [(self.reporter.step or 0, 0.0)] if groups else []
        if groups and not user_optimizer_code(self.run.optimizer):
            self._count_zero()
        elif groups:  # A custom optimizer may use a learning rate of its own, so the weights are compared a step later.
            self._weights = WeightSamples(trainable(self.run.model)[-_SAMPLED_TENSORS:])
            self._weights.before()
        return None

    def can_wait(self) -> int:
        rate = groups[0].get("lr") if (groups := getattr(self._optimizer, "param_groups", ())) else None
        is_settled = self._updates >= self._plan_update and self._weights is None
        return _RECORDED_STEPS if is_settled and type(rate) is float and rate else 0

    def catch_up(self, steps: list[UsualStep]) -> None:
        self._updates += len(steps)
        self._rates += [(number, rate) for number, _, _, _, rate in steps]

    def pause(self) -> None:
        self._history.extend(self._rates)
        self._rates = []

    saved = end = close = pause

    def _updated_by_hooks(self) -> bool:
        return any(p.grad is None and optimizers.steps_in_backward(p) for p in self.run.model.parameters())

    def _count_zero(self) -> None:
        self._zeros += 1
        self.emit(ZeroLearningRate(self._zeros, self._planned))

    def _plan(self, scheduler: Any, steps: int | None, now: float | None = None) -> bool:
        schedule: Callable[[int], float] | None = optimizers.schedule_of(scheduler)
        if schedule is None or not steps:
            return False
        optimizer, done = self.run.optimizer, (self.reporter.step or 1) - 1
        base = float(max(scheduler.base_lrs))
        if optimizer is not None and optimizers.innermost(scheduler.optimizer) is not optimizers.innermost(optimizer):
            if scheduler.optimizer.param_groups is not optimizer.param_groups and highest_learning_rate(optimizer) == 0:
                self.emit(PlannedLearningRates(steps, ((done + 1, 0.0),), base, other_optimizer=True))
            return True
        if now is not None and now != schedule(scheduler.last_epoch):
            return False  # Something else sets the learning rate.
        points = range(done, steps, ceil(steps / PLANNED_POINTS))
        rates = tuple((point + 1, schedule(scheduler.last_epoch + point - done)) for point in points)
        self.emit(PlannedLearningRates(steps, rates, base))
        return True
