"""Whether gradients reach the weights, and how far the weights move."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Movement:
    """Counts for the sampled elements of one parameter, summed over the sampled updates."""

    name: str
    size: int
    dtype: str
    with_gradient: int
    """How often an element had a nonzero gradient."""
    moved: int
    """How often it then changed."""


@dataclass(frozen=True)
class Movements:
    """The movements of the parameters that have at least 32 bits."""

    parameters: tuple[Movement, ...]
    learning_rate: float


class RoundedMovements(Movements):
    """The movements of all parameters, if some have 16 bits and the optimizer rounds to the nearest value."""


@dataclass(frozen=True)
class IdleParameter:
    """A trainable parameter that has had no gradient."""

    name: str
    size: int
    ran: bool
    """Whether its module was seen to run in the forward pass."""


@dataclass(frozen=True)
class GradientReach:
    """Which of the optimizer's trainable parameters got no gradient in the first steps."""

    steps: int
    elements: int
    idle: tuple[IdleParameter, ...]
    all_zero: bool = False
    idle_layers: tuple[str, ...] = ()
    """The layers of a stack that ran, and in which no parameter had a gradient."""
    detached_blocks: tuple[str, ...] = ()
    """The modules in which no parameter had a gradient, although they lie before modules that had one."""


@dataclass(frozen=True)
class PlannedUpdates:
    """The updates that a run will make with Adam, each of which moves a weight by about the learning rate at most."""

    steps: int
    learning_rate: float


@dataclass(frozen=True)
class Displacement:
    """How far the weights have moved in a run that has ended."""

    distance: float
    """The root mean square of the change, for the parameter that has moved most."""
    baseline_loss: float | None = None
    """The loss of a classifier that knows only how common each class is."""
    pretrained: bool | None = False
    """Whether `from_pretrained` loaded the classifier's weights. None if that was not recorded."""
