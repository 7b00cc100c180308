"""Facts about how a run ends."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Ending:
    step: int
    planned: int
    stop_asked: bool
    empty_epoch: bool


@dataclass(frozen=True)
class LoopEnding:
    """Where a hand-written loop has left a schedule that it steps with each update."""

    position: int
    length: int
    evaluated: bool
    """An evaluation may have been the reason to stop."""
