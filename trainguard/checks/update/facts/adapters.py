"""What an adapter trains, and what it leaves frozen or untied."""

from dataclasses import dataclass
from typing import Literal

UntrainedSign = Literal["resized", "mean", "zero", "spare", "shared"]
"""What shows that an embedding row was never trained."""


@dataclass(frozen=True)
class FrozenTokens:
    """The tokens of a batch whose rows in a frozen embedding were never trained, if there are any."""

    embedding: str = ""
    tokens: tuple[tuple[int, UntrainedSign], ...] = ()
    adapters: bool = False
    rows: tuple[int, ...] = ()


@dataclass(frozen=True)
class TiedWeights:
    """The config ties the output head to the embedding."""

    embedding: str
    head: str
    broken_by: Literal["adapter", "shared adapter", "saved copy", "copy"] | None = None
    """What changes them separately: an adapter on one of them, one adapter for both, PEFT's copy, or another copy."""
    trained: tuple[str, ...] = ()
    survives: bool = False
    """Whether the installed libraries keep both copies through merging, saving and loading."""


@dataclass(frozen=True)
class AdapterTargets:
    """The names in an adapter's `target_modules`. They are listed only if one of them matches no module."""

    adapter: str
    unmatched: tuple[str, ...] = ()
    matched: tuple[str, ...] = ()
    available: tuple[str, ...] = ()
    """The last part of the name of each module that has a weight matrix."""
