"""The shapes that operators were given, and the shapes that they claim."""

from dataclasses import dataclass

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
