"""An exception in a forward pass."""

from dataclasses import dataclass

from trainguard.core.facts.batch import Batch


@dataclass(frozen=True)
class Crash:
    """The model or the loss raised, and no index or view explains it."""

    error: str
    batch: Batch
    earlier: tuple[str, ...] = ()
    """The exceptions that led to it, or were being handled."""
