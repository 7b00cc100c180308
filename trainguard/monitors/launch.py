"""Compares the launch with the run, and tells the guard's poll of the ranks how the run goes."""

from trainguard.facts.ranks import ConfigMismatch, DoubleSplit, Drift, Launch, SharedBatch
from trainguard.inspection.launch import read_launch
from trainguard.monitors.base import Monitor


class LaunchMonitor(Monitor):
    facts = (Launch,)

    def preflight(self) -> None:
        self.guard.skip("the launch is known only in a live run", Launch)

    def start(self) -> None:
        self.guard.feed(read_launch(self.run.accelerator, self.run.model, self.run.trainer))


class Polling(Monitor):
    """If it is off on a rank, that rank abstains."""

    facts = (ConfigMismatch, DoubleSplit, Drift, SharedBatch)

    def preflight(self) -> None:
        self.guard.skip("ranks are compared only in a live run", DoubleSplit, Drift, SharedBatch)

    def start(self) -> None:
        if self.guard.poll is not None:
            self.guard.poll.start(self.run)

    def epoch(self) -> None:
        if self.guard.poll is not None:
            self.guard.poll.epoch()

    def after_backward(self) -> None:
        if self.guard.poll is not None:
            self.guard.poll.backward()

    def before_update(self) -> None:
        if self.guard.poll is not None:
            self.guard.poll.update()
