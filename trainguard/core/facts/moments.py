"""The moments at which custom rules run."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Moment:
    batch: Any = None
    step: int | None = None
    split: str | None = None
    rows: tuple[int, ...] = ()


class AtStart(Moment):
    """Before the first batch."""


class AtBatch(Moment):
    """A batch is built, and the model has not seen it."""


class AtStep(Moment):
    """The gradients of a step are ready, and not yet applied."""
