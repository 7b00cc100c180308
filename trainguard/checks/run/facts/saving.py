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
    """The Trainer's own checkpoint code will run during training."""
    live: bool
    certain: bool = True
    """False where the code that failed is the user's own."""
    saved_at_end: bool = False
    """The program is known to save the model after training."""


@dataclass(frozen=True)
class DiskRoom:
    folder: str
    free: int
    checkpoint: int
    """Bytes of one checkpoint, estimated from below."""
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
    """Where the user's own code takes part in saving."""
    has_shards: bool
    """The folder also holds a distributed checkpoint, from which the weights can be recovered."""


@dataclass(frozen=True)
class SavedCheckpoint:
    """A checkpoint that `verify` was given."""

    folder: str
    faults: tuple[str, ...]
    """Of the files besides the weights."""
    certain: bool
    """False if only its name makes it a checkpoint."""
