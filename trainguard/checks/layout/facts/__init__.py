"""Axes, leaks, operator shapes and strided buffers."""

from dataclasses import dataclass
from typing import Any, Literal

from trainguard.core.facts.forward import IllegalView


@dataclass(frozen=True)
class Scramble:
    """A legal reshape that moved an axis."""

    axis: str
    module: str | None
    location: str | None
    before: tuple[str, ...]
    after: tuple[str, ...]
    """Both shapes, with the probe's sizes replaced by the axes' names."""


@dataclass(frozen=True)
class LatentView:
    """A view that is legal for the run's batches only because they have one row or one token."""

    view: IllegalView
    axis: str


@dataclass(frozen=True)
class Leak:
    module: str
    """The path of the module in which the dependence begins; empty for the model's own `forward`."""
    module_class: str
    defined_at: str | None
    change: float
    """How far the outputs moved when the forbidden inputs were changed, relative to the largest output."""
    tiny: bool = False
    """Seen on a tiny model of the same classes, and not on the model itself."""

    @property
    def location(self) -> str | None:
        return self.module or self.defined_at

    @property
    def proof(self) -> str:
        subject = "a tiny model of the same classes" if self.tiny else "the model"
        place = f"{self.module or 'the forward method of the model'} ({self.module_class})"
        return f"moved the outputs of {subject} by {100 * self.change:.2g}% of their size, starting in {place}"

    @property
    def evidence(self) -> dict[str, Any]:
        return {
            "module": self.module,
            "class": self.module_class,
            "defined_at": self.defined_at,
            "change": self.change,
            "twin": self.tiny,
        }


class RowLeak(Leak):
    """A row depends on another row."""


class FutureLeak(Leak):
    """A position that is trained to predict the next token depends on later ones."""


@dataclass(frozen=True)
class PackedLeak(Leak):
    """A document depends on the one before it in the row."""

    marked_by: str = ""
    """The key of the batch that marks the borders."""
    flat_mask: bool = False
    """The batch also has a 2-D attention mask, which marks no border."""


@dataclass(frozen=True)
class PaddingLeak(Leak):
    """Real tokens depend on padded positions."""

    side: str = "right"


Shape = tuple[int, ...]


@dataclass(frozen=True)
class DeclaredShape:
    """An output as it was declared and as it came out."""

    operator: str
    declared_by: str
    """Who made the claim, as in "its fake kernel"."""
    declared: tuple[int | str | None, ...]
    """A size that is no integer was left open, and matches any."""
    actual: Shape
    location: str | None
    believed_by: Literal["this run", "compiled code"] = "this run"
    """Only a compiler reads a fake kernel, so an eager run is sound whatever that says."""
    of_library: bool = False
    """The declaration is in an installed package, where the user cannot correct it."""


@dataclass(frozen=True)
class LinearCall:
    """The arguments of `input @ weight.T + bias`."""

    input: Shape
    weight: Shape
    bias: Shape | None = None
    device_dims: int = 0
    module: str | None = None
    location: str | None = None
    ran: bool = False
    """The kernel accepted them, so a bias that does not fit was broadcast."""


@dataclass(frozen=True)
class UncheckedOperator:
    """An operator whose declaration could not be held against a real result."""

    operator: str
    reason: str
    of_library: bool = False


@dataclass(frozen=True)
class Heads:
    """The heads of one attention module, as its projections bear them out."""

    module: str
    query: int
    key_value: int
    query_shards: int = 1
    key_value_shards: int = 1
    """Into how many parts tensor parallelism cuts the projection's outputs, and leaves them cut."""
    width: int | None = None
    """The width that is split into heads, where the head size is only its rounded quotient."""
    library: bool = True
    """False for a module of the user's, which may make up for an uneven split in its own way."""


Harm = Literal["gaps", "overlap", "order", "disagreement", "refused"]


@dataclass(frozen=True)
class StridedBuffer:
    """A tensor whose strides the backend mishandles or has refused."""

    collective: str
    backend: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    harm: Harm
    location: str | None
    other_rank: int | None = None
    """For a disagreement: the rank whose buffer has its dimensions in another order."""


@dataclass(frozen=True)
class UnjudgedBuffer:
    collective: str
    location: str | None
    reason: str
