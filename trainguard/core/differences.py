"""What differs between two runs."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

Section = Literal["data", "tokens", "model", "settings", "versions", "results"]
SECTIONS: tuple[Section, ...] = get_args(Section)
"""From the most telling."""
Curve = list[tuple[int, float]]


@dataclass(frozen=True)
class Difference:
    section: Section
    name: str
    a: Any
    b: Any
    note: str = ""
    """What it means, where the values do not say so."""
    follows_from: str | None = None
    """The name of an earlier difference that probably explains this one."""
    is_digest: bool = False
    """Whether the values are fingerprints, so that only the note means anything to a reader."""


@dataclass
class ComparedRun:
    folder: Path
    """The run's folder."""
    output: str | None
    time: float
    step: int | None
    command: str | None = None
    curves: dict[str, Curve] = field(default_factory=dict)


@dataclass(repr=False)
class RunDiff:
    """Iterating over it gives the differences, the most telling first."""

    a: ComparedRun
    b: ComparedRun
    differences: list[Difference]
    results: dict[str, tuple[Any, Any]]
    """The final figures of both runs, whether they differ or not."""
    parting_step: int | None
    """The first step at which the training losses differ by more than rounding."""
    not_compared: dict[str, str]
    """The reason for each part that was left out."""
    notes: list[str] = field(default_factory=list)

    def __iter__(self) -> Iterator[Difference]:
        return iter(self.differences)

    def __len__(self) -> int:
        return len(self.differences)

    def __getitem__(self, index: int) -> Difference:
        return self.differences[index]

    def __repr__(self) -> str:
        from trainguard.render.diff_text import diff_text

        return diff_text(self)
