"""What the reshape probe finds."""

from dataclasses import dataclass

from trainguard.core.facts.forward import IllegalView


@dataclass(frozen=True)
class MixedAxes:
    """A legal reshape that moved an axis."""

    axis: str
    module: str | None
    location: str | None
    before: tuple[str, ...]
    after: tuple[str, ...]
    """Both shapes have the names of the axes in place of the probe's sizes."""


@dataclass(frozen=True)
class LatentView:
    """A view that is legal for the run's batches only because they have one row or one token."""

    view: IllegalView
    axis: str
