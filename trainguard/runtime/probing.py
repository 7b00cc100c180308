"""Decides when each probe runs."""

from collections.abc import Iterator
from typing import Any

from trainguard.facts.batch import Batch
from trainguard.runtime.judge import Judge
from trainguard.runtime.rehearsal import Rehearsal


class Probing:
    def __init__(self, rehearsal: Rehearsal, judge: Judge) -> None:
        self._rehearsal, self._judge = rehearsal, judge
        self.done = False

    def run(self, batch: Batch) -> Iterator[Any]:
        """Facts and `Skipped` entries. Called for each training batch until `done`."""
        self.done = True
        yield from ()
