"""Distinguishes a run that was asked to stop from one that ran out of data."""

from collections.abc import Callable
from typing import Any

from trainguard.checks.monitor import Monitor
from trainguard.checks.run.facts.ending import Ending
from trainguard.compat.transformers_.trainer_patches import wrap_epoch_end


class RunEndMonitor(Monitor):
    facts = (Ending,)
    live_only = "how a run ends is known only at its end"

    def prepare(self) -> None:
        self._step_at_epoch: int | None = None
        self._epoch_stopped = False

    def start(self) -> None:
        if self.trainer is not None:
            wrap_epoch_end(self.patcher, self.trainer, self.contained(self._on_epoch_end))
        else:
            self.reporter.not_applicable(
                "the planned length of a custom loop is known only from a learning rate schedule", Ending
            )

    def epoch(self) -> None:
        if self.trainer is not None:
            self._step_at_epoch = self.trainer.state.global_step

    def _on_epoch_end(self, original: Callable[..., Any], args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        self._epoch_stopped |= control.should_epoch_stop
        return original(args, state, control, **kwargs)

    def end(self) -> None:
        if (trainer := self.trainer) is None or self._step_at_epoch is None:
            return
        state = trainer.state
        # After an epoch without a batch, Trainer sets `should_training_stop` itself.
        empty = state.global_step == self._step_at_epoch
        asked = self._epoch_stopped or (trainer.control.should_training_stop and not empty)
        self.emit(Ending(state.global_step, state.max_steps, asked, empty))
