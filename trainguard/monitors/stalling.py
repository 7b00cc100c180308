"""Has the ranks watched for one that stalls."""

from trainguard.facts.ranks import Stall
from trainguard.monitors.base import Monitor


class Stalling(Monitor):
    facts = (Stall,)

    def start(self) -> None:
        guard = self.guard
        guard.ledger.watch_for_stalls(guard.judge, lambda: (guard.step, guard.split))
