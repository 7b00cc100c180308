"""What a policy generates and is paid for, and how it stands to its reference and its sampler."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class RewardFunction:
    name: str
    weight: float
    location: str | None
    columns: tuple[str, ...] = ()
    """The columns of the data that its code reads."""
    may_be_penalty: bool = False
    """Whether 0 may be its best value."""


@dataclass(frozen=True)
class Sampling:
    limit: int | None
    """The most tokens that a completion may have."""
    masks_truncated: bool
    greedy_by: str | None
    """The setting that leaves no randomness, with its value."""
    resumed: bool


@dataclass(slots=True)
class Rollouts:
    """One round of generation in training, pooled over all ranks. A group is the completions of one prompt."""

    number: int
    functions: tuple[RewardFunction, ...]
    sampling: Sampling
    size: int
    """Of a group."""
    rewards: list[list[float]]
    """By completion and function. NaN stands for None too. For a few numbers, lists cost a step less than arrays."""
    totals: list[float]
    """The weighted sums. NaN where no function gave a number."""
    means: list[float]
    """For each function. NaN if it gave no number."""
    judged: int
    """The groups with two totals or more, none of them infinite."""
    varying: int
    """Those of them whose totals differ."""
    finite: bool
    """Whether every reward is."""
    truncated: float
    """The share of the completions that reached the limit."""
    completions: Sequence[Any] = field(repr=False)
    """Texts or messages. None for one that only another rank knows."""
    first_own: int
    """The place of this rank's first completion, which the next three begin with."""
    own_ids: Sequence[Sequence[int]] = field(repr=False)
    own_rows: Sequence[Mapping[str, Any]] = field(repr=False)
    own_row_numbers: tuple[int, ...]

    @property
    def groups(self) -> int:
        return len(self.totals) // self.size

    def text(self, place: int) -> str:
        return as_text(self.completions[place])

    def rows_at(self, places: Sequence[int]) -> tuple[int, ...]:
        own = (place - self.first_own for place in places)
        return tuple(self.own_row_numbers[at] for at in own if 0 <= at < len(self.own_row_numbers))


def as_text(value: Any) -> str:
    """A prompt or a completion, which may be messages, whose content may have parts."""
    if isinstance(value, Mapping):
        parts = (value.get(key) for key in ("reasoning_content", "thinking", "content", "text", "function"))
        return " ".join(filter(None, map(as_text, parts))) if {"role", "type"} & value.keys() else str(value)
    if isinstance(value, list):
        return "\n".join(map(as_text, value))
    return "" if value is None else str(value)


@dataclass(frozen=True)
class LastRound:
    """Training has ended, and this was its last round."""

    rollouts: Rollouts


@dataclass(frozen=True)
class RewardFailure:
    """A reward function raised, in the run or on made-up completions."""

    name: str
    error: str
    location: str | None
    missing: tuple[str, ...] = ()
    """The columns that it asks for, and that the data lacks."""
    columns: tuple[str, ...] = ()
    source: Literal["function", "result", "model", "library"] = "function"
    """What has raised: the function, the trainer over its call or its result, a reward model, or one of TRL's own."""
    gets_messages: bool = False
    wrong_form: bool = False
    """It takes completions in the other form: texts for messages, or the reverse."""
    completion: str | None = None
    """The made-up one, where the exception may be due to what that says."""
    rows: tuple[int, ...] = ()


@dataclass(frozen=True)
class Reference:
    """The reference model against the policy, before the first update."""

    kind: Literal["model", "adapter off", "stored"]
    """Where the reference's log probabilities come from."""
    shared: str | None = None
    """A trained parameter that is the reference's too."""
    differing: str | None = None
    """A parameter with other values in the reference."""
    names: tuple[str, str] = ("", "")
    """What the policy and the reference were loaded from."""
    gap: float | None = None
    """Between their log probabilities, in nats a token. None if it is not known, or noise would hide it."""
    precision: Literal["full", "half", "quantised"] = "full"


@dataclass(frozen=True)
class ChosenLikelihood:
    """The mean log probability of the chosen answers over some batches, under the policy and the reference."""

    policy: float
    reference: float
    tokens: float
    """In the average answer."""
    batches: int


@dataclass(frozen=True)
class SamplerGap:
    """The mean distance between the sampler's and the policy's log probability of a sampled token, in one round."""

    nats: float
