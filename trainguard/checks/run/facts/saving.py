"""Facts about saving: failures of the first save, disk space, and the contents of checkpoints."""

from dataclasses import dataclass
from typing import Literal

SavePart = Literal[
    "folder", "config", "generation config", "adapter config", "weights", "tokenizer", "arguments", "scheduler", "state"
]


@dataclass(frozen=True)
class SaveFailure:
    part: SavePart
    error: str
    location: str
    scheduled: bool
    """Trainer's built-in checkpoint code will run during training."""
    live: bool
    certain: bool = True
    """False if the code that failed is custom."""
    saved_at_end: bool = False
    """The program is known to save the model after training."""


@dataclass(frozen=True)
class DiskRoom:
    folder: str
    free: int
    checkpoint: int
    """A lower bound on the bytes of one checkpoint."""
    count: int
    """How many more checkpoints will be on the disk at one time."""
    live: bool


@dataclass(frozen=True)
class Checkpoint:
    folder: str
    trained: int
    missing: tuple[str, ...]
    empty: tuple[str, ...]
    damage: str | None
    custom: str | None
    """The location of custom code that takes part in saving."""
    has_shards: bool
    """The folder also holds a distributed checkpoint, from which the weights can be recovered."""


@dataclass(frozen=True)
class SavedCheckpoint:
    """A checkpoint that `verify` was given."""

    folder: str
    faults: tuple[str, ...]
    """The missing or truncated files, other than the weights."""
    certain: bool
    """False if only its name makes it a checkpoint."""
