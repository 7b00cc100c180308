"""An exception in a forward pass."""

from dataclasses import dataclass

from trainguard.core.facts.batch import Batch


@dataclass(frozen=True)
class Crash:
    """The model or the loss raised an exception that no bad index or illegal view explains."""

    error: str
    batch: Batch
    earlier: tuple[str, ...] = ()
    """The exceptions that caused it, or that were being handled when it was raised."""
