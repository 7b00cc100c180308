"""The shapes of operators and linear layers."""

from dataclasses import dataclass
from typing import Literal

Shape = tuple[int, ...]


@dataclass(frozen=True)
class DeclaredShape:
    """The declared and the actual shape of an output."""

    operator: str
    declared_by: str
    """The source of the declaration, such as "its fake kernel"."""
    declared: tuple[int | str | None, ...]
    """A size that is not an integer is dynamic, and matches any size."""
    actual: Shape
    location: str | None
    used_by: Literal["this run", "compiled code"] = "this run"
    """Only a compiler reads a fake kernel, so a wrong one does not affect an eager run."""
    of_library: bool = False
    """Whether the declaration is in an installed package, where the user cannot correct it."""


@dataclass(frozen=True)
class UncheckedOperator:
    """An operator whose declared shape could not be compared with a real result."""

    operator: str
    reason: str
    of_library: bool = False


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
    """Whether the call succeeded. If so, a bias of the wrong shape was broadcast."""
