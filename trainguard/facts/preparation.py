"""What a trainer's own preparation does to the rows, before any batch exists."""

from dataclasses import dataclass
from typing import Literal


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
    enough: int
    """The limit at which 99% of the rows keep their answers whole."""
    examples: tuple[int, ...]
    """The first rows that are cut, numbered as they were before any was dropped."""


@dataclass(frozen=True)
class ChatMisfit:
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
