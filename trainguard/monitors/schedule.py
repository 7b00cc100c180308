"""Observes the learning rate: as it is planned where that can be known, and as it is in each step."""

from collections.abc import Callable, Sized
from math import ceil
from typing import Any

from trainguard.compat import optimizers
from trainguard.facts.update import RatePlan, ZeroRate
from trainguard.inspection.gradients import top_rate
from trainguard.monitors.base import Monitor

PLANNED_POINTS = 200


class ScheduleMonitor(Monitor):
    facts = (RatePlan, ZeroRate)

    def setup(self) -> None:
        self._planned: int | None = None
        self._zeros = 0
        self._started = False

    def preflight(self) -> None:
        trainer: Any = self.run.trainer
        scheduler = optimizers.given_scheduler(trainer)
        builders = ("create_optimizer", "create_scheduler", "create_optimizer_and_scheduler")
        stock = all(optimizers.is_library_method(trainer, name) for name in builders)
        if scheduler is not None:
            known = self._plan(scheduler, _planned_steps(trainer))
        elif known := stock and not trainer.optimizer_cls_and_kwargs and not trainer.args.deepspeed:
            # Trainer's own schedule spans the run, so only the base rate can be at fault.
            base = trainer.args.learning_rate
            if trainer.optimizer is not None:
                base = top_rate(trainer.optimizer, "initial_lr") or top_rate(trainer.optimizer)
            if base == 0:
                self.guard.feed(RatePlan(_planned_steps(trainer) or 0, ((1, 0.0),), 0.0))
        if not known:
            self.guard.skip("the schedule is only known once the run uses it", RatePlan)

    def before_update(self) -> None:
        rate, trainer = top_rate(self.run.optimizer), self.run.trainer
        if not self._started and trainer is not None:
            self._started, self._planned = True, trainer.state.max_steps
            self._plan(trainer.lr_scheduler, self._planned, rate)
        if rate == 0:
            self._zeros += 1
            self.guard.feed(ZeroRate(self._zeros, self._planned))

    def _plan(self, scheduler: Any, steps: int | None, now: float | None = None) -> bool:
        schedule: Callable[[int], float] | None = optimizers.schedule_of(scheduler)
        if schedule is None or not steps:
            return False
        optimizer, done = self.run.optimizer, (self.guard.step or 1) - 1
        base = float(max(scheduler.base_lrs))
        if optimizer is not None and optimizers.innermost(scheduler.optimizer) is not optimizers.innermost(optimizer):
            if scheduler.optimizer.param_groups is not optimizer.param_groups and top_rate(optimizer) == 0:
                self.guard.feed(RatePlan(steps, ((done + 1, 0.0),), base, detached=True))
            return True
        if now is not None and now != schedule(scheduler.last_epoch):
            return False  # Something else sets the rate.
        points = range(done, steps, ceil(steps / PLANNED_POINTS))
        rates = tuple((point + 1, schedule(scheduler.last_epoch + point - done)) for point in points)
        self.guard.feed(RatePlan(steps, rates, base))
        return True


def _planned_steps(trainer: Any) -> int | None:
    args = trainer.args
    if args.max_steps > 0:
        return int(args.max_steps)
    if not isinstance(trainer.train_dataset, Sized):
        return None
    batches = ceil(len(trainer.train_dataset) / (args.train_batch_size * args.world_size))
    return ceil(args.num_train_epochs * ceil(batches / args.gradient_accumulation_steps))
