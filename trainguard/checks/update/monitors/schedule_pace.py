"""Observes how a scheduler is stepped, against the length that it was built for."""

from typing import Any

from trainguard.checks.monitor import DONE, Monitor
from trainguard.checks.run.facts.ending import LoopEnding
from trainguard.checks.update.facts import SchedulePace, ScheduleSize
from trainguard.checks.update.readers.gradients import top_rate
from trainguard.compat import optimizers
from trainguard.compat.torch_.schedulers import length_of, scheduler_of

EVERY = 8
"""Updates between two looks at a loop's scheduler."""


class SchedulePaceMonitor(Monitor):
    facts = (ScheduleSize, SchedulePace, LoopEnding)

    def prepare(self) -> None:
        self._scheduler: Any = None
        self._updates = self._epochs = self._first = 0
        self._evaluated = False
        self.reporter.not_applicable("no schedule of a fixed length was built by your own code", ScheduleSize)

    def preflight(self) -> None:
        trainer, steps = self.trainer, self.setup.hyperparameters.steps
        if trainer is None:
            self.reporter.leave_to_run("only the run shows how the loop steps its scheduler", *self.facts)
        elif steps and (length := length_of(optimizers.given_scheduler(trainer))) is not None:
            # Preflight does not know how many processes will share the data.
            if self.live or trainer.args.max_steps > 0 or length.steps > steps:
                self.emit(ScheduleSize(*length, steps, trainer.args.gradient_accumulation_steps))
            else:
                self.reporter.leave_to_run("the number of steps depends on the launch", ScheduleSize)

    def start(self) -> None:
        if self.trainer is not None:
            self.preflight()
            return
        optimizer = optimizers.innermost(self.run.optimizer)
        if hasattr(optimizer, "param_groups"):
            scheduler: Any = scheduler_of(
                optimizer, optimizers.prepared_schedulers(self.run.accelerator), self.run.scheduler
            )
            if (length := length_of(scheduler)) is not None:
                self._scheduler, self._length, self._first = scheduler, length, scheduler.last_epoch

    def epoch(self) -> None:
        self._epochs += 1

    def evaluation(self) -> Any:
        self._evaluated = True
        return DONE

    def before_update(self) -> Any:
        if self._scheduler is None:
            return DONE
        if self._updates and self._updates % EVERY == 0:
            self.emit(self._pace(ended=False))
        self._updates += 1
        return None

    def end(self) -> None:
        if self._scheduler is not None and self._updates:
            self.emit(pace := self._pace(ended=True))
            if self._length.in_updates and pace.position - self._first >= self._updates - 1:
                self.emit(LoopEnding(pace.position, pace.length, self._evaluated or not self.run.model.training))

    def _pace(self, *, ended: bool) -> SchedulePace:
        position, length = self._scheduler.last_epoch, self._length
        return SchedulePace(
            *length,
            position=position,
            stepped=position - self._first,
            updates=self._updates,
            epochs=self._epochs,
            rate=top_rate(self.run.optimizer) or 0.0,
            ended=ended,
        )
