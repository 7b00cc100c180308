"""What a report shows beside its findings: rows token by token, their lengths, and training curves."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple

from trainguard.core.results.log import Results

Role = Literal["trained", "masked", "padding", "trained padding", "input"]
"""`input` is a token that has no target of its own, or of which that is not known."""

Point = tuple[Any, ...]
"""A step, and what was measured in it."""


class Token(NamedTuple):
    text: str
    ids: tuple[int, ...]
    """Several, where one character is spread over several tokens."""
    target: str | None = None
    """What the model is asked for here, if that is not the token itself."""
    repeats: int = 1


@dataclass(frozen=True)
class Span:
    """Neighbouring tokens with one role, in one document."""

    role: Role
    document: int
    tokens: tuple[Token | int, ...]
    """A number stands for so many tokens that were left out."""


@dataclass(frozen=True)
class TokenRow:
    title: str
    counts: dict[Role, int]
    spans: tuple[Span, ...]
    note: str = ""
    omitted: int = 0
    """How many tokens follow the last span."""
    beside: bool = False
    """Whether it is the second of a pair, with the row before it."""


class History:
    """Evenly spaced steps, in bounded memory. When it is full, every other point goes and the spacing doubles."""

    CAPACITY = 1024

    def __init__(self) -> None:
        self._kept: list[Point] = []
        self._latest: list[Point] = []
        self._seen, self._every = 0, 1

    def extend(self, new: list[Point]) -> None:
        for point in new:
            if self._seen % self._every == 0:
                self._kept.append(point)
                if len(self._kept) > self.CAPACITY:
                    del self._kept[1::2]
                    self._every *= 2
            self._seen += 1
        self._latest = new[-1:] or self._latest

    @property
    def points(self) -> list[Point]:
        """The step that ended a run is never left out."""
        return self._kept + [point for point in self._latest if point is not self._kept[-1]]


@dataclass(frozen=True)
class JobDescription:
    """What is trained on what, in words."""

    model: str = ""
    data: str = ""


class PaidCompletion(NamedTuple):
    total: float
    step: int | None
    rewards: tuple[float, ...]
    prompt: str
    completion: str


@dataclass
class RolloutData:
    functions: tuple[str, ...]
    limit: int | None
    """Of a completion's length."""
    rounds: History = field(default_factory=History)
    """Step, the share of groups with no advantage, the mean length, and each function's mean."""
    best: list[PaidCompletion] = field(default_factory=list)
    worst: list[PaidCompletion] = field(default_factory=list)


@dataclass(frozen=True)
class MemoryUse:
    """Allocated bytes on one device."""

    peak: int
    weights: int
    gradients: int
    optimizer: int
    batch: str = ""
    """The one with which the peak is reached, in words."""

    @property
    def state(self) -> int:
        return self.weights + self.gradients + self.optimizer

    @property
    def parts(self) -> dict[str, int]:
        """Activations are all that the peak has beyond the others."""
        others = {"weights": self.weights, "gradients": self.gradients, "optimizer": self.optimizer}
        return others | {"activations": max(self.peak - self.state, 0)}


@dataclass
class Plan:
    parameters: int
    trainable_parameters: int
    steps: int | None = None
    tokens: int | None = None
    """That the whole run trains on."""
    memory: MemoryUse | None = None
    device: str = ""
    """What the memory is counted for, or why it is not."""
    device_bytes: int | None = None
    fits: bool = False
    """Whether the estimate leaves the device enough room for its own needs."""
    on_gpu: bool = True
    uncounted: tuple[str, ...] = ()
    assumed: tuple[str, ...] = ()


class PartSummary(NamedTuple):
    """One of a run's starts: the first, a resume, or a later evaluation."""

    name: str
    kind: str
    began: str
    resumed_at: int
    verdict: str
    batches: int


class Learned(NamedTuple):
    """`verify`'s answer to whether the model has learned."""

    answer: Literal["yes", "no", "too early", "unclear", "unknown"]
    reason: str


@dataclass
class ReportData:
    job: JobDescription = JobDescription()
    began: datetime = field(default_factory=lambda: datetime.now().astimezone())
    examined: str = ""
    """What was looked at, where that is not batches."""
    has_selection: bool = False
    """Whether `select` has turned rules off."""
    is_strict: bool = False
    """Whether the command fails on a warning. The verdict is the same either way."""
    rows: list[TokenRow] = field(default_factory=list)
    lengths: Counter[int] = field(default_factory=Counter)
    """Live only: how many rows of the opening batches have each length."""
    has_padding: bool = False
    """Live only: whether any of those rows is padded."""
    limit: int | None = None
    """The length at which the trainer cuts rows."""
    positions: int | None = None
    """The longest row that the model is made for."""
    losses: History = field(default_factory=History)
    """Step, loss and gradient norm."""
    rates: History = field(default_factory=History)
    """Step and learning rate."""
    rollouts: RolloutData | None = None
    parts: list[PartSummary] = field(default_factory=list)
    """Empty if the run was started only once."""
    plan: Plan | None = None
    results: Results | None = None
    learned: Learned | None = None
