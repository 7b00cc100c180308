"""Has the ranks watched for one that stalls."""

from trainguard.facts.stalls import Stall
from trainguard.runtime.observers.base import Observer


class Stalling(Observer):
    facts = (Stall,)

    def start(self) -> None:
        guard = self.guard
        guard.ledger.watch_for_stalls(guard.judge, lambda: (guard.step, guard.split))
