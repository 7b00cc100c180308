"""Steps whose loss or gradients are NaN or infinite."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NonfiniteOrigin:
    """Where a NaN or infinite value first appears."""

    kind: str
    """`input`, `weight`, `output` (of a module) or `gradient` (of a parameter)."""
    name: str
    rows: tuple[int, ...] = ()


@dataclass(frozen=True)
class NonfiniteStep:
    """A step whose loss or gradient norm is NaN or infinite, and which no gradient scaler will skip."""

    loss: float
    norm: float | None
    nonfinite_gradients: bool
    """Whether the gradients that the optimizer is about to apply are NaN or infinite."""
    rows: tuple[int, ...]
    origin: NonfiniteOrigin | None = None
    custom_optimizer: str | None = None
    """Where the user's optimizer is defined. It may skip the step or repair the gradients."""
    first: bool = False
    """Whether no update has been made yet."""
    applied: bool = False
    """Whether the custom optimizer has stepped, and the weights are no longer finite."""
    no_targets: bool = False
    """Whether every label of the step is -100."""


@dataclass(frozen=True)
class SkippedSteps:
    """The fp16 gradient scaler has skipped `count` steps in a row."""

    count: int
    rows: tuple[int, ...]


@dataclass(frozen=True)
class DroppedStep:
    """DeepSpeed has skipped a step because of its gradients, and the run has no loss scale to explain an overflow."""

    loss: float
    rows: tuple[int, ...]
