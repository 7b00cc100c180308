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
    """How far a custom loop got through its learning rate schedule."""

    position: int
    length: int
    evaluated: bool
    """An evaluation may have been the reason to stop."""
