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
    """A drift in a model that is wrapped neither in DDP nor in ZeRO."""

    drift: Drift


@dataclass(frozen=True)
class SharedBatch:
    """Ranks that should have different batches began a step with the same one."""

    epoch: int
    turn: int
    digest: int
    rows: int
    ranks: tuple[int, ...]
    """All ranks if all share the batch, or else two that do."""


@dataclass(frozen=True)
class DoubleSplit:
    """Data that differs by rank, in a loader that accelerate splits by rank."""

    first: Literal["sampler", "stream", "rows"]
    """Where the first split happens."""
    ways: int
    """Into how many parts accelerate splits it."""
    dispatched: bool = False
    ranks: tuple[int, ...] = ()


@dataclass(frozen=True)
class Launch:
    """What was requested at launch, and what is in effect in this process."""

    launched: int
    """The number of processes according to the environment variables."""
    by_launcher: bool
    """Whether torch's launcher, which `accelerate launch` uses too, started this process."""
    joined: int
    unmet_sharding: str | None
    strategy: str


@dataclass(frozen=True)
class UnguardedRanks:
    """Some ranks take part in the run's collectives, but have no guard that has connected to this rank's."""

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
    """The backend's timeout, in seconds."""
    stack: tuple[str, ...]
    """The stack of the first of `ranks`, innermost call last. Empty if its process does not respond."""
    location: str | None
