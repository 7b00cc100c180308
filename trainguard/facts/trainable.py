"""Facts about which weights a run can change."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class AllFrozen:
    """No parameter of the model or of the optimizer requires a gradient."""

    parameters: int
    inference_adapters: tuple[str, ...] = ()


@dataclass(frozen=True)
class LossCutOff:
    """The model has trainable parameters, and the loss depends on none of them."""

    trainable: int
    has_graph: bool
    """Whether `backward` runs all the same."""
    checkpointing: bool


@dataclass(frozen=True)
class OptimizerGap:
    """Trainable parameters that no optimizer of the run holds."""

    missed: tuple[str, ...]
    missed_values: int
    trainable: int
    trainable_values: int
    strays: int
    """Trainable tensors in the optimizer that the model does not have."""
    trains_others: bool
    """Some of those are shaped like nothing in the model, so they are no leftovers of it."""


Freshness = Literal["resized", "mean", "zero", "spare"]


@dataclass(frozen=True)
class FrozenTokens:
    """A batch holds tokens whose embedding rows were never trained, and cannot be."""

    table: str
    tokens: tuple[tuple[int, Freshness], ...]
    adapters: bool
    rows: tuple[int, ...] = ()


@dataclass(frozen=True)
class SplitTie:
    """The config ties the embedding to the head, and the run changes them separately."""

    embedding: str
    head: str
    kind: Literal["adapter", "shared adapter", "saved copy", "copy"]
    """An adapter on the shared matrix, one for both its uses, a copy that PEFT made, or any other copy."""
    changed: tuple[str, ...]
    survives: bool = False
    """The installed libraries keep both copies through merging, saving and loading."""


@dataclass(frozen=True)
class UnmatchedTargets:
    """Names in an adapter's `target_modules` that no module has."""

    adapter: str
    unmatched: tuple[str, ...]
    matched: tuple[str, ...]
    available: tuple[str, ...]
    """The last parts of the names of modules that have a weight matrix."""
