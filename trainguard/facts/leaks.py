"""An output was shown to depend on an input that it must not see."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Leak:
    module: str
    """The path of the module in which the dependence begins; empty for the model's own `forward`."""
    module_class: str
    defined_at: str | None
    change: float
    """How far the outputs moved when the forbidden inputs were changed, relative to the largest output."""
    twin: bool = False
    """Seen on a small twin, and not on the model itself."""

    @property
    def place(self) -> str:
        return f"{self.module or 'the forward method of the model'} ({self.module_class})"

    @property
    def location(self) -> str | None:
        return self.module or self.defined_at

    @property
    def proof(self) -> str:
        subject = "a small twin of the model" if self.twin else "the model"
        return f"moved the outputs of {subject} by {100 * self.change:.2g}% of their size, starting in {self.place}"

    @property
    def evidence(self) -> dict[str, Any]:
        return {
            "module": self.module,
            "class": self.module_class,
            "defined_at": self.defined_at,
            "change": self.change,
            "twin": self.twin,
        }


@dataclass(frozen=True)
class RowLeak(Leak):
    """A row depends on another row."""


@dataclass(frozen=True)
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
