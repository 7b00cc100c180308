"""The values of the loss, and how it is computed."""

from dataclasses import dataclass

StepLoss = tuple[int, float, tuple[int, ...]]
"""The step, its finite loss on this rank, and its rows."""


@dataclass(frozen=True)
class StepLosses:
    """The losses of the optimizer steps since the previous fact of this type."""

    steps: list[StepLoss]


@dataclass(frozen=True)
class LossHistory:
    """The finite losses of a run that has ended, at evenly spaced steps."""

    last_step: int
    losses: tuple[float, ...]


@dataclass(frozen=True)
class FirstLosses:
    """The mean cross-entropy in each of the first steps of a pretrained language model."""

    losses: tuple[float, ...]
    rows: tuple[int, ...]
    unloaded: tuple[str, ...] = ()
    """The weight matrices that the checkpoint lacked."""
    tokenizer_matches: bool | None = None
    """Whether the tokenizer has the vocabulary that is saved with the checkpoint. None if that is unknown."""
    changed_keys: tuple[str, ...] = ()
    """The keys in which the config differs from the checkpoint's."""
    random_adapter: bool = False
    """Whether an adapter was initialised so that it changes the model's output from the start."""
    answer_tokens: float | None = None
    """For a causal model whose prompts are masked: the mean length of an answer in the last of these batches."""


@dataclass(frozen=True)
class AccumulatedLoss:
    """How a loss was computed that Trainer does not divide by the number of accumulation steps."""

    accumulation: int
    averages: bool
    """Whether it takes a mean, or divides."""
    compensates: bool
    """Whether it uses `num_items_in_batch` or the number of accumulation steps."""
    location: str | None
    declaration: str | None
    """The statement that makes this version of Trainer do the division, if there is one."""


@dataclass(frozen=True)
class LossInput:
    """Whether probabilities go straight into a loss function that expects logits or log-probabilities."""

    activation: str | None = None
    """`softmax` or `sigmoid` if they do."""
    loss: str = ""


@dataclass(frozen=True)
class IgnoredClass:
    """A loss with one label per row ignores one of its classes."""

    label: int
    classes: int
