"""How custom training code uses gradients, and switches between train and eval mode."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GradientUse:
    """What happened to the gradients in the first updates of a custom loop."""

    updates: int
    repeats: int
    """How many updates applied a gradient that an earlier update had applied."""
    lost: int
    """How many batches contributed to no update."""
    used: int


@dataclass(frozen=True)
class NoUpdate:
    """Batches have gone through the model, and the optimizer has not stepped."""

    batches: int
    has_backward: bool
    accumulation: int


@dataclass(frozen=True)
class BareBackward:
    """Every backward pass of a step used `loss.backward()` instead of `accelerator.backward`."""

    accumulation: int
    scaled: bool


@dataclass(frozen=True)
class TrainedInEvalMode:
    updates: int
    after_training: bool
    """Whether earlier updates were made in train mode."""
    module: str


@dataclass(frozen=True)
class EvaluatedInTrainMode:
    module: str
    location: str | None


@dataclass(frozen=True)
class DropoutInEvaluation:
    location: str | None
    """Where a dropout is applied in eval mode, if one is."""
