"""Facts that compare a run with the one that it continues, by a resume or by loading its saved model."""

from dataclasses import dataclass
from typing import Any, NamedTuple

Names = tuple[str, ...]


class Change(NamedTuple):
    name: str
    saved: Any
    now: Any


class CustomCode(NamedTuple):
    method: str
    place: str


@dataclass(frozen=True)
class Override:
    """A setting that the checkpoint replaces. Parameter groups may differ, so there can be several values."""

    name: str
    asked: tuple[float, ...]
    used: tuple[float, ...]
    certain: bool = True
    """False if the saved run may have changed the value itself, as a schedule does."""


@dataclass(frozen=True)
class ResumedSettings:
    folder: str
    step: int | None
    """None for a hand-written loop."""
    overrides: tuple[Override, ...] = ()
    schedule: tuple[Change, ...] = ()
    """The changes to the learning rate schedule that take effect."""
    seed: Change | None = None
    """A new seed for the order of the rows, in the middle of an epoch."""


@dataclass(frozen=True)
class ResumedData:
    folder: str
    step: int | None
    changes: Names
    """How the training data differs, in words."""
    skips_data: bool
    """Whether a Trainer skips the batches that it takes to be trained on."""
    is_small: bool = False
    """Whether only a few rows differ, as after the repair of a bad one."""


@dataclass(frozen=True)
class ArrivedWeights:
    """The model at the start of the run, beside the saved run's."""

    folder: str
    resumes: bool
    trained: int = 0
    """How many of the saved run's trained tensors were compared."""
    missed: Names = ()
    """The folder has their trained values, but the model does not."""
    unsaved: Names = ()
    """Neither has them, and the folder has no tensor of that name."""
    outdated: Names = ()
    """The model has the folder's values, which are not those that the saved run had."""
    of_adapter: bool = False
    """Whether these three lists include tensors of an adapter."""
    frozen: int = 0
    """How many of its frozen matrices and scales were compared."""
    other_frozen: Names = ()
    under_adapter: bool = False
    """Whether `other_frozen` includes a layer that the adapter changes."""
    bases: tuple[str | None, str | None] = (None, None)
    """Where the saved run's model and this one were loaded from."""
    unmerged: Names = ()
    """The saved run had an adapter on these layers. This model has none, and the base model's values."""
    rescaled: tuple[Change, ...] = ()
    custom: CustomCode | None = None
    """The user's code that takes part in loading."""
