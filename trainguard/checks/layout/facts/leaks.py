"""Outputs that depend on inputs that they must not see."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Leak:
    module: str
    """The path of the module in which the dependence begins. It is empty for the model's top-level `forward`."""
    module_class: str
    defined_at: str | None
    change: float
    """How much the outputs changed when the forbidden inputs were changed, relative to the largest output."""
    tiny: bool = False
    """Whether it was measured on a tiny model of the same classes, instead of the model itself."""

    @property
    def location(self) -> str | None:
        return self.module or self.defined_at

    @property
    def effect(self) -> str:
        """The end of a sentence that begins with the input that was changed."""
        tested = ". trainguard measured this on a small model of the same architecture" if self.tiny else ""
        place = self.module or "the model's forward method"
        percent = float(f"{100 * self.change:.2g}")
        return f"changed the outputs by {percent:g}%, starting in {place} ({self.module_class}){tested}"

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
    """A position that is trained to predict the next token depends on later tokens."""


@dataclass(frozen=True)
class PackedLeak(Leak):
    """A document depends on the one before it in the row."""

    marked_by: str = ""
    """The key of the batch that marks the document boundaries."""
    flat_mask: bool = False
    """Whether the batch also has a 2-D attention mask, which marks no boundary."""


@dataclass(frozen=True)
class PaddingLeak(Leak):
    """Real tokens depend on padded positions."""

    side: str = "right"
