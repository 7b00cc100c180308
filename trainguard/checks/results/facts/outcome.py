"""The moments at which a model's results are judged. The counts and their log are in `core/results/`."""

from dataclasses import dataclass

from trainguard.core.results.log import Measurement, Results


@dataclass(frozen=True)
class Measured:
    """A measurement has just been added to the results, during training or after it."""

    results: Results
    latest: Measurement


@dataclass(frozen=True)
class Ended:
    """Training is over. It is given again after each later evaluation."""

    results: Results
    losses: tuple[float, ...] = ()
    """The training loss at evenly spaced steps."""


@dataclass(frozen=True)
class Examined:
    """`verify` has measured the saved model, and perhaps its base, on the recorded rows."""

    results: Results
    recorded: Results | None = None
    """The run's own, which cover more rows."""


@dataclass(frozen=True)
class ResumedLoss:
    """The training loss of single steps, or means of a few, on both sides of a resume."""

    step: int
    before: tuple[float, ...]
    """The last ones up to the checkpoint. Up to 32 are of use."""
    after: tuple[float, ...]
    """The first ones since. At least 3 are needed, and 8 are enough."""
    checkpoint: str = ""
    first: float | None = None
    """With which the earlier run began."""
    steps_per_loss: int = 1
    """How many steps each of `before` is the mean of."""
