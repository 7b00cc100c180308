"""What a report shows beside its findings: rows token by token, their lengths, and the history of the loss."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, NamedTuple

Role = Literal["trained", "masked", "padding", "trained padding", "input"]
"""`input` is a token that has no target of its own, or of which that is not known."""

Point = tuple[int, float, float | None]
"""Step, loss and gradient norm."""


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


class LossHistory:
    """Evenly spaced steps, in bounded memory. When it is full, every other point goes and the spacing doubles."""

    CAPACITY = 1024

    def __init__(self, data: "ReportData") -> None:
        self._data, self._seen, self._every = data, 0, 1
        data.loss_history, data.latest = [], None

    def extend(self, new: list[Point]) -> None:
        points = self._data.loss_history
        for point in new:
            if self._seen % self._every == 0:
                points.append(point)
                if len(points) > self.CAPACITY:
                    del points[1::2]
                    self._every *= 2
            self._data.latest, self._seen = point, self._seen + 1


@dataclass(frozen=True)
class Job:
    """What is trained on what, in words."""

    model: str = ""
    data: str = ""


@dataclass
class ReportData:
    job: Job = Job()
    began: datetime = field(default_factory=lambda: datetime.now().astimezone())
    wanted_rows: int = 4
    abridged: bool = True
    """Whether long rows are shortened."""
    rows: list[TokenRow] = field(default_factory=list)
    lengths: Counter[int] = field(default_factory=Counter)
    """Live only: how many rows of the opening batches have each length."""
    limit: int | None = None
    """The length at which the trainer cuts rows."""
    positions: int | None = None
    """The longest row that the model is made for."""
    loss_history: list[Point] = field(default_factory=list)
    latest: Point | None = None
    """The history is thinned out as it grows, and the step that ended a run must not be missing."""
