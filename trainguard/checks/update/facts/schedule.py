"""The learning rate and its scheduler."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PlannedLearningRates:
    """The highest learning rate of any parameter group, at steps spread evenly over the run."""

    steps: int
    rates: tuple[tuple[int, float], ...]
    base: float
    other_optimizer: bool = False
    """Whether the scheduler belongs to a different optimizer than the one that trains."""


@dataclass(frozen=True)
class ZeroLearningRate:
    """So far, the learning rate of every parameter group has been zero in `count` steps."""

    count: int
    planned: int | None


@dataclass(frozen=True)
class Schedule:
    """What a scheduler was built for."""

    length: int
    warmup: int = 0
    in_updates: bool = True
    """Whether it is known to count optimizer steps, and not epochs."""
    has_floor: bool = False
    """Whether it stays at a learning rate above zero after its end."""


@dataclass(frozen=True)
class TrainerSchedule:
    """A scheduler that was passed to a Trainer, and the length of the run."""

    schedule: Schedule
    steps: int
    accumulation: int = 1


@dataclass(frozen=True)
class LoopSchedule:
    """How a custom loop has stepped its scheduler so far."""

    schedule: Schedule
    position: int
    stepped: int
    """How often it was stepped in this run, which is less than `position` after a resume."""
    updates: int
    epochs: int
    learning_rate: float
    ended: bool
