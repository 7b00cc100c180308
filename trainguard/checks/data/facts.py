"""Data files, whole datasets, and what a trainer's preparation does to the rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class FileProblem:
    """Something in a data file, in the user's terms."""

    location: str | None
    cause: str
    fix: str
    fatal: bool = True
    """False where the run still gets usable rows."""


@dataclass(frozen=True)
class Unreadable:
    """The loader raised, and this is why."""

    problem: FileProblem


@dataclass(frozen=True)
class Misread:
    """The loader did not raise, and gave something else than the file's author meant."""

    problem: FileProblem


@dataclass(frozen=True)
class SplitFiles:
    """The files that were loaded into one split."""

    split: str
    paths: tuple[str, ...]


@dataclass(frozen=True)
class AbsentColumns:
    """None of the `wanted` sets of columns is complete."""

    present: tuple[str, ...]
    wanted: tuple[tuple[str, ...], ...]
    location: str | None
    fallback: str | None = None
    """The column that the run takes instead, silently."""
    setting: str | None = None
    """The config's key that names other columns."""


@dataclass(frozen=True)
class UnseenLabels:
    """Labels of a held-out split that no training row has, where the classes are those of the training rows."""

    labels: tuple[str, ...]
    classes: tuple[str, ...]
    rows: tuple[int, ...]
    location: str


@dataclass(frozen=True)
class Overlap:
    eval_rows: int
    pairs: tuple[tuple[int, int], ...]
    """Each evaluation row that is also a training row, and that training row."""


@dataclass(frozen=True)
class LabelColumn:
    """How many of all training rows have nothing but -100 in their labels."""

    rows: int
    empty: int
    examples: tuple[int, ...]


@dataclass(frozen=True)
class Truncation:
    """One split's rows as they were tokenized, against the length at which they are then cut."""

    rows: int
    limit: int
    too_long: int
    cut: int
    """Rows that lose part or all of their answer. Plain text has none."""
    lost: int
    """Rows that lose all of it."""
    enough: int | None
    """The limit at which 99% of the rows keep their answers whole. None if the rows were read after the trainer."""
    examples: tuple[int, ...]
    """The first rows that are cut, numbered as they were before any was dropped."""
    setting: str = "max_length"


@dataclass(frozen=True)
class ChatMismatch:
    """Messages that the chat template does not render as what they are."""

    effect: Literal["rejected", "dropped", "unread", "copied"]
    """`dropped`: a role's text is left out. `unread`: a key's is. `copied`: a role is printed as a foreign name."""
    names: tuple[str, ...]
    """The roles, or the keys."""
    row: int
    texts: frozenset[str]
    """What that row says, by which it can be found in a file."""
    meant: tuple[str, ...] = ()
    """The usual name for each of `names`, where all have one."""
    cause: str = ""
    has_assistant: bool = True
    """Whether any message of the split has the role `assistant`."""
    location: str | None = None
    stops: bool = True
    """False in a run that has begun, which the template has let through."""


@dataclass(frozen=True)
class DroppedContent:
    """Parts of conversations that the chat template leaves out wherever it was tried on them."""

    parts: tuple[Literal["tool calls", "tools", "reasoning", "system"], ...]
    row: int
    texts: frozenset[str]
    example: str
    key: str | None = None
    """Where the data has its reasoning, if that is not inside the content."""
    read_key: str | None = None
    """Where the template would read it."""
    location: str | None = None


@dataclass(frozen=True)
class DroppedRows:
    """What a trainer's filter has taken of one split."""

    rows: int
    dropped: int
    limit: int | None
    too_long: int
    """Of the dropped rows."""
    enough: int | None
    """The limit that keeps 99% of the rows, if their lengths are still known."""
    examples: tuple[int, ...]


@dataclass(frozen=True)
class Examples:
    """What the rows of a trainer for chats or preferences say. Each tuple holds the numbers of rows."""

    rows: int
    unanswered: tuple[int, ...] = ()
    """Conversations without an assistant's turn."""
    empty: tuple[int, ...] = ()
    contradicted: tuple[int, ...] = ()
    """Another row prefers the opposite."""
    labels: Mapping[object, int] | None = None
    """How many of all rows have each, where they mark answers as desirable or not."""
