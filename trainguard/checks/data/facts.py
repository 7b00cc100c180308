"""Data files, whole datasets, and what a trainer's preparation does to the rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class FileProblem:
    """A problem in a data file. `cause` and `fix` are lower-case clauses, which the rules turn into sentences."""

    location: str | None
    cause: str
    fix: str
    fatal: bool = True
    """False if the run still gets usable rows."""


@dataclass(frozen=True)
class Unreadable:
    """Why the loader raised an exception."""

    problem: FileProblem


@dataclass(frozen=True)
class Misread:
    """The loader succeeded, but its result is not what the file's author intended."""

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
    """The column that the run silently uses instead."""
    setting: str | None = None
    """The config key that selects other columns."""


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
    train_rows: int | None = None
    """How many were compared. None if the training rows were searched and not counted, as in the scan of a check."""
    distinct: int = 0
    """How many different rows they have."""
    twins: int = 0
    """How many of them equal another training row."""


@dataclass(frozen=True)
class Duplicates:
    """The training rows that were compared with each other."""

    rows: int
    distinct: int
    common: tuple[tuple[int, int], ...]
    """The most frequent rows that are not very short, in that order: the first index of each, and its count."""
    copies: tuple[int, ...] = ()
    """The first indices of the most frequent one."""


@dataclass(frozen=True)
class LabelColumn:
    """How many of all training rows have nothing but -100 in their labels."""

    rows: int
    empty: int
    examples: tuple[int, ...]


@dataclass(frozen=True)
class Truncation:
    """The tokenized rows of one split, compared with the length at which they are truncated."""

    rows: int
    limit: int
    too_long: int
    cut: int
    """Rows that lose part or all of their answer. Plain text has no answer."""
    lost: int
    """Rows that lose all of it."""
    enough: int | None
    """The limit at which 99% of the rows keep their answers whole. None if they were already truncated."""
    examples: tuple[int, ...]
    """The first truncated rows, numbered as they were before any was dropped."""
    setting: str = "max_length"
    is_estimate: bool = False
    """Whether `lost` is from a sample."""


@dataclass(frozen=True)
class ChatMismatch:
    """Messages that the chat template does not render correctly."""

    effect: Literal["rejected", "dropped", "unread", "copied"]
    """`dropped`: a role's text is left out. `unread`: a key is ignored. `copied`: an unknown role is printed as is."""
    names: tuple[str, ...]
    """The roles, or the keys."""
    row: int
    texts: frozenset[str]
    """The strings of that row, by which it can be found in a file."""
    meant: tuple[str, ...] = ()
    """The standard role for each of `names`, if all have one."""
    cause: str = ""
    has_assistant: bool = True
    """Whether any message of the split has the role `assistant`."""
    location: str | None = None
    stops: bool = True
    """False during training, when the trainer has already rendered the rows without an exception."""


@dataclass(frozen=True)
class DroppedContent:
    """Parts of conversations that the chat template leaves out in every conversation that was tested."""

    parts: tuple[Literal["tool calls", "tools", "reasoning", "system"], ...]
    row: int
    texts: frozenset[str]
    example: str
    key: str | None = None
    """The message key that holds the reasoning."""
    read_key: str | None = None
    """The message key from which the template reads reasoning."""
    location: str | None = None


@dataclass(frozen=True)
class DroppedRows:
    """The rows that a trainer's filter has removed from one split."""

    rows: int
    dropped: int
    limit: int | None
    too_long: int
    """How many of the dropped rows reach the limit."""
    enough: int | None
    """The limit that keeps 99% of the rows, if their lengths are still known."""
    examples: tuple[int, ...]


@dataclass(frozen=True)
class Examples:
    """Unusable rows in a chat or preference dataset. Each tuple holds row numbers."""

    rows: int
    unanswered: tuple[int, ...] = ()
    """Conversations without an assistant turn."""
    empty: tuple[int, ...] = ()
    contradicted: tuple[int, ...] = ()
    """Another row prefers the opposite."""
    labels: Mapping[object, int] | None = None
    """The count of each label over all rows, if labels mark answers as desirable or not (KTO)."""
    answer_column: str = "completion"
