"""Observes how a scheduler is stepped, compared with the length that it was built for."""

from typing import Any

from trainguard.checks.monitor import DONE, Monitor
from trainguard.checks.run.facts.ending import LoopEnding
from trainguard.checks.update.facts.schedule import LoopSchedule, Schedule, TrainerSchedule
from trainguard.checks.update.readers.gradients import highest_learning_rate
from trainguard.compat import optimizers
from trainguard.compat.torch_.schedulers import length_of, scheduler_of

CHECK_INTERVAL = 8
"""A loop's scheduler is checked once in this many updates."""


class SchedulerMonitor(Monitor):
    facts = (TrainerSchedule, LoopSchedule, LoopEnding)

    def prepare(self) -> None:
        self._scheduler: Any = None
        self._updates = self._epochs = self._first = 0
        self._evaluated = False

    def preflight(self) -> None:
        trainer, steps = self.trainer, self.setup.hyperparameters.steps
        if trainer is None:
            self.reporter.leave_to_run("only the run shows how the loop steps its scheduler", *self.facts)
        elif steps and (length := length_of(optimizers.given_scheduler(trainer))) is not None:
            # Preflight does not know how many processes will share the data.
            if self.live or trainer.args.max_steps > 0 or length.steps > steps:
                self.emit(TrainerSchedule(Schedule(*length), steps, trainer.args.gradient_accumulation_steps))
            else:
                self.reporter.leave_to_run("the number of steps depends on the launch", TrainerSchedule)

    def start(self) -> None:
        if self.trainer is not None:
            self.preflight()
            return
        optimizer = optimizers.innermost(self.run.optimizer)
        if hasattr(optimizer, "param_groups"):
            scheduler: Any = scheduler_of(
                optimizer, optimizers.prepared_schedulers(self.run.accelerator), self.run.scheduler
            )
            self.run.scheduler = self.run.scheduler or scheduler
            if (length := length_of(scheduler)) is not None:
                self._scheduler, self._schedule, self._first = scheduler, Schedule(*length), scheduler.last_epoch

    def epoch(self) -> None:
        self._epochs += 1

    def evaluation(self) -> Any:
        self._evaluated = True
        return DONE

    def before_update(self) -> Any:
        if self._scheduler is None:
            return DONE
        if self._updates and self._updates % CHECK_INTERVAL == 0:
            self.emit(self._pace(ended=False))
        self._updates += 1
        return None

    def end(self) -> None:
        if self._scheduler is not None and self._updates:
            self.emit(pace := self._pace(ended=True))
            if self._schedule.in_updates and pace.position - self._first >= self._updates - 1:
                evaluated = self._evaluated or not self.run.model.training
                self.emit(LoopEnding(pace.position, self._schedule.length, evaluated))

    def _pace(self, *, ended: bool) -> LoopSchedule:
        position = self._scheduler.last_epoch
        return LoopSchedule(
            self._schedule,
            position=position,
            stepped=position - self._first,
            updates=self._updates,
            epochs=self._epochs,
            learning_rate=highest_learning_rate(self.run.optimizer) or 0.0,
            ended=ended,
        )
