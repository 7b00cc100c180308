"""Which parameters are trainable, and whether the loss and the optimizer include them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AllFrozen:
    """No parameter of the model or of the optimizer requires a gradient."""

    parameters: int
    inference_adapters: tuple[str, ...] = ()
    backward_fails: bool = False
    adapter: bool = False


@dataclass(frozen=True)
class DetachedLoss:
    """The model has trainable parameters, and the loss depends on none of them."""

    trainable: int
    has_graph: bool
    """Whether `backward` still runs."""
    checkpointing: bool


@dataclass(frozen=True)
class OptimizerCoverage:
    """The trainable parameters that are in none of the run's optimizers, if there are any."""

    missed: tuple[str, ...] = ()
    missed_values: int = 0
    trainable: int = 0
    trainable_values: int = 0
    foreign: int = 0
    """How many trainable tensors of the optimizer are not in the model."""
    trains_others: bool = False
    """Whether some of those have a shape that the model lacks, so that they are not from an old copy of it."""
    step: int | None = None


@dataclass(frozen=True)
class UnregisteredParameters:
    """Parameters outside the model that get gradients from the loss, and have not changed."""

    names: tuple[str, ...]
    updates: int
