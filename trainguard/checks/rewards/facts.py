"""The completions and rewards of a policy, and how it compares with its reference model and its sampler."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class RewardFunction:
    name: str
    weight: float
    location: str | None
    columns: tuple[str, ...] = ()
    """The dataset columns that its code reads."""


@dataclass(frozen=True)
class Sampling:
    limit: int | None
    """The maximum number of tokens in a completion."""
    masks_truncated: bool
    greedy_setting: str | None
    """A setting that makes sampling nearly deterministic, such as `top_k=1`."""
    resumed: bool


@dataclass(slots=True)
class Rollouts:
    """One round (TRL's generation batch) of training, gathered from all ranks.

    A group is the completions of one prompt.
    """

    round_number: int
    functions: tuple[RewardFunction, ...]
    sampling: Sampling
    group_size: int
    rewards: list[list[float]]
    """By completion, then by function. None is stored as NaN. At this size, lists are faster than arrays."""
    totals: list[float]
    """The weighted sum for each completion. NaN where no function returned a number."""
    means: list[float]
    """The mean for each function. NaN if it returned no number."""
    comparable_groups: int
    """How many groups have at least two totals, none of them infinite."""
    varying_groups: int
    """How many of those have totals that differ."""
    all_finite: bool
    truncated_share: float
    """The share of the completions that reached the length limit."""
    completions: Sequence[Any] = field(repr=False)
    """Strings or lists of messages. None for a completion that only another rank has."""
    local_offset: int
    """The index of this rank's first completion. The `local_` fields start there."""
    local_ids: Sequence[Sequence[int]] = field(repr=False)
    local_rows: Sequence[Mapping[str, Any]] = field(repr=False)
    local_row_numbers: tuple[int, ...]

    @property
    def groups(self) -> int:
        return len(self.totals) // self.group_size

    def text(self, index: int) -> str:
        return as_text(self.completions[index])

    def rows_at(self, indices: Sequence[int]) -> tuple[int, ...]:
        """The dataset rows of these completions, as far as they are on this rank."""
        local = (index - self.local_offset for index in indices)
        return tuple(self.local_row_numbers[index] for index in local if 0 <= index < len(self.local_row_numbers))


def as_text(value: Any) -> str:
    """The text of a prompt or a completion, which may be a list of messages whose content has parts."""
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
    """A reward function raised an exception, during training or on a test completion."""

    name: str
    error: str
    location: str | None
    missing: tuple[str, ...] = ()
    """The columns that the function needs and the dataset lacks."""
    columns: tuple[str, ...] = ()
    source: Literal["function", "result", "model", "library"] = "function"
    """What raised: a custom function, the trainer (over the call or its result), a reward model, or a TRL function."""
    gets_messages: bool = False
    wrong_form: bool = False
    """Whether the function expects strings and gets lists of messages, or the reverse."""
    completion: str | None = None
    """The test completion, if its content may have caused the exception."""
    rows: tuple[int, ...] = ()


@dataclass(frozen=True)
class Reference:
    """The reference model compared with the policy, before the first update."""

    kind: Literal["model", "adapter off", "stored"]
    """Where the reference log probabilities come from."""
    shared: str | None = None
    """A trainable parameter of the policy that is also a parameter of the reference."""
    differing: str | None = None
    """A parameter whose values differ in the reference."""
    names: tuple[str, str] = ("", "")
    """What the policy and the reference were loaded from."""
    gap: float | None = None
    """The difference in log probability, in nats per token. None if it is unknown, or if dropout would hide it."""
    precision: Literal["full", "half", "quantized"] = "full"


@dataclass(frozen=True)
class ChosenLikelihood:
    """The mean log probability of the chosen answers over some batches, under the policy and the reference."""

    policy: float
    reference: float
    tokens: float
    """The mean length of an answer."""
    batches: int


@dataclass(frozen=True)
class SamplerGap:
    """The mean absolute difference between the sampler's and the policy's log probability of a token, in one round."""

    nats: float
