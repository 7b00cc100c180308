"""Facts about how the ranks of a run compare."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Drift:
    """Parameters whose bits differ between ranks."""

    names: tuple[str, ...]
    """In the model's order."""
    compared: int
    groups: tuple[tuple[int, ...], ...]
    """The ranks that agree on the first of them, the largest group first."""
    trainable: bool
    cause: Literal["bypassed", "moved", "gradients", "changed"] = "changed"


@dataclass(frozen=True)
class UnjoinedDrift:
    """The same, in a model that no wrapper keeps equal."""

    drift: Drift


@dataclass(frozen=True)
class SharedBatch:
    """Ranks that should have different batches began a step with the same one."""

    epoch: int
    turn: int
    digest: int
    rows: int
    ranks: tuple[int, ...]
    """All that share it, or if not every rank does, two of them."""


@dataclass(frozen=True)
class DoubleSplit:
    """Data that differs by rank, in a loader that accelerate splits by rank."""

    first: Literal["sampler", "stream", "rows"]
    """Where the first split shows."""
    ways: int
    """Into how many parts accelerate splits it."""
    dispatched: bool = False
    ranks: tuple[int, ...] = ()


@dataclass(frozen=True)
class Launch:
    """What was asked for, and what this process runs."""

    launched: int
    """How many processes the environment speaks of."""
    by_launcher: bool
    """Whether torch's launcher, which `accelerate launch` uses too, started this process."""
    joined: int
    unmet_sharding: str | None
    strategy: str


@dataclass(frozen=True)
class UnguardedRanks:
    """Ranks take part in the run's collectives, and no guard of theirs has joined this rank's."""

    rank: int
    size: int


@dataclass(frozen=True)
class ConfigMismatch:
    """A setting that differs between ranks."""

    name: str
    ranks_by_value: Mapping[Any, tuple[int, ...]]
    """The most common value first."""


@dataclass(frozen=True)
class Stall:
    """Some ranks have not entered a collective that others entered `seconds` ago."""

    ranks: tuple[int, ...]
    waiting: int
    seconds: float
    timeout: float
    """The backend's patience."""
    stack: tuple[str, ...]
    """Of the first of `ranks`, innermost call last. Empty if its process does not answer."""
    location: str | None
