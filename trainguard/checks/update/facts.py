"""Which weights a run can change, and what its optimizer steps do."""

from dataclasses import dataclass
from typing import Literal

StepLoss = tuple[int, float, tuple[int, ...]]
"""The step, its finite loss on this rank, and its rows."""


@dataclass(frozen=True)
class StepLosses:
    """Of the optimizer steps since the last such fact."""

    steps: list[StepLoss]


@dataclass(frozen=True)
class NonfiniteOrigin:
    """Where a value that is not finite first appears."""

    kind: str
    """`input`, `weight`, `output` (of a module) or `gradient` (of a parameter)."""
    name: str
    rows: tuple[int, ...] = ()


@dataclass(frozen=True)
class NonfiniteStep:
    """A step whose loss or gradient norm is NaN or infinite, and which no scaler will skip."""

    loss: float
    norm: float | None
    poisoned: bool
    """Whether the gradients that the optimizer is about to apply are not finite."""
    rows: tuple[int, ...]
    origin: NonfiniteOrigin | None = None
    own_optimizer: str | None = None
    """Where the user's optimizer is defined, which may skip the step or repair the gradients."""
    first: bool = False
    """No update has been made yet."""
    applied: bool = False
    """That optimizer has stepped, and the weights are no longer finite."""
    no_targets: bool = False
    """Whether every label of the step is -100."""


@dataclass(frozen=True)
class SkippedSteps:
    """The fp16 scaler has skipped this many steps in a row."""

    count: int
    rows: tuple[int, ...]


@dataclass(frozen=True)
class DroppedStep:
    """DeepSpeed has skipped a step for its gradients, in a run that has no loss scale to explain an overflow."""

    loss: float
    rows: tuple[int, ...]


@dataclass(frozen=True)
class OpeningLoss:
    """The mean cross-entropy of the first steps of a language model whose trained weights were loaded."""

    losses: tuple[float, ...]
    rows: tuple[int, ...]
    unloaded: tuple[str, ...] = ()
    """The matrices that the checkpoint lacked."""
    own_tokenizer: bool | None = None
    """Whether the tokenizer has the vocabulary that lies beside the checkpoint. None if that is not known."""
    changed: tuple[str, ...] = ()
    """The keys in which the config differs from the checkpoint's."""
    changing_adapter: bool = False
    """An adapter was initialised so that it changes the model from the start."""


@dataclass(frozen=True)
class Movement:
    """The sampled elements of one parameter, summed over the updates that were watched at the full learning rate."""

    name: str
    size: int
    dtype: str
    pushed: int
    """How often an element had a gradient."""
    moved: int
    """How often it then changed."""


@dataclass(frozen=True)
class Movements:
    """Of parameters with at least 32 bits."""

    parameters: tuple[Movement, ...]
    rate: float


class RoundedMovements(Movements):
    """Of all parameters, where some have 16 bits and the optimizer rounds to the nearest value."""


@dataclass(frozen=True)
class Idle:
    """A trainable parameter that has had no gradient."""

    name: str
    size: int
    ran: bool
    """Whether its module was seen to run in the forward pass."""


@dataclass(frozen=True)
class GradientReach:
    """Which of the optimizer's trainable parameters the opening steps have reached."""

    steps: int
    elements: int
    idle: tuple[Idle, ...]
    all_zero: bool
    idle_block: bool = False
    """Whether all of one in a stack of layers is among those that ran."""


@dataclass(frozen=True)
class LossScaling:
    """How a loss that the Trainer does not divide by the accumulation count was computed."""

    accumulation: int
    averages: bool
    """It takes a mean, or divides."""
    compensates: bool
    """It reads `num_items_in_batch` or the accumulation count."""
    location: str | None
    declaration: str | None
    """The statement that has this version of Trainer do the division, if there is one."""


@dataclass(frozen=True)
class RatePlan:
    """The highest learning rate of any group, at steps spread evenly over the run."""

    steps: int
    rates: tuple[tuple[int, float], ...]
    base: float
    detached: bool = False
    """The scheduler drives another optimizer than the one that trains."""


@dataclass(frozen=True)
class ZeroRate:
    """The learning rate of every group is zero in this step."""

    count: int
    """In how many steps it has been so far."""
    planned: int | None


@dataclass(frozen=True)
class AllFrozen:
    """No parameter of the model or of the optimizer requires a gradient."""

    parameters: int
    inference_adapters: tuple[str, ...] = ()
    backward_fails: bool = False
    adapter: bool = False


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
    step: int | None = None


Freshness = Literal["resized", "mean", "zero", "spare", "shared"]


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


@dataclass(frozen=True)
class PlannedUpdates:
    """Of Adam, whose step moves a weight by about the rate at most."""

    steps: int
    rate: float


@dataclass(frozen=True)
class Displacement:
    """The run has ended."""

    steps: int
    losses: tuple[float, ...]
    """Of evenly spaced steps."""
    distance: float
    """The root mean square of the change of the parameter that has moved most."""
    guess: float | None
    """The loss of a classifier that knows only how common each class is."""
    pretrained: bool


@dataclass(frozen=True)
class GradientUse:
    """What became of the gradients in the opening updates of the user's own loop."""

    updates: int
    repeats: int
    """The updates that applied a gradient which an earlier one had applied."""
    lost: int
    """The batches of which no gradient was in any update."""
    used: int


@dataclass(frozen=True)
class NoUpdate:
    batches: int
    has_backward: bool
    accumulation: int


@dataclass(frozen=True)
class BareBackward:
    """All backward passes of a step went past the accelerator."""

    accumulation: int
    scaled: bool


@dataclass(frozen=True)
class TrainedInEvalMode:
    updates: int
    after_training: bool
    module: str


@dataclass(frozen=True)
class EvaluatedInTrainMode:
    module: str
    location: str | None


@dataclass(frozen=True)
class DropoutInEvaluation:
    location: str | None
    """Of a dropout that is applied in evaluation mode, if there is one."""


@dataclass(frozen=True)
class ScheduleSize:
    """A scheduler that was given to a Trainer."""

    length: int
    warmup: int
    in_updates: bool
    rests: bool
    steps: int
    accumulation: int


@dataclass(frozen=True)
class SchedulePace:
    """The scheduler of a hand-written loop, so far."""

    length: int
    warmup: int
    in_updates: bool
    """Whether it is known to count optimizer steps, and not epochs."""
    rests: bool
    """Whether it stays at a rate above zero after its end."""
    position: int
    stepped: int
    updates: int
    epochs: int
    rate: float
    ended: bool


@dataclass(frozen=True)
class LossInput:
    """Probabilities that go straight into a loss which expects something else, if any do."""

    squash: str | None = None
    loss: str = ""


@dataclass(frozen=True)
class StrayParameters:
    """Parameters outside the model that get gradients from the loss, and have not changed."""

    names: tuple[str, ...]
    updates: int


@dataclass(frozen=True)
class Loading:
    """The matrices of a model that `from_pretrained` built."""

    source: str
    loaded: int
    fresh: tuple[str, ...]
    fresh_elements: int


@dataclass(frozen=True)
class FrozenRandom:
    """Matrices that were not loaded and are not trained, and on which the loss depends."""

    names: tuple[str, ...]
    unsaved: bool


@dataclass(frozen=True)
class InitialAdapter:
    """An adapter that was read from disk, with so many of its B matrices still zero."""

    name: str
    zero: int
    matrices: int


@dataclass(frozen=True)
class NestedAdapters:
    depth: int


@dataclass(frozen=True)
class IgnoredClass:
    """A loss with one label a row leaves out one of its classes."""

    label: int
    classes: int


@dataclass(frozen=True)
class NeverLoaded:
    """A model has the config of a checkpoint, and still its initial weights."""

    source: str
    frozen: bool
