"""What became of the data files when the run's own loader read them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Flaw:
    """Something in a data file, in the user's terms."""

    location: str | None
    cause: str
    fix: str
    fatal: bool = True
    """False where the run still gets usable rows."""


@dataclass(frozen=True)
class Unreadable:
    """The loader raised, and this is why."""

    flaw: Flaw


@dataclass(frozen=True)
class Misread:
    """The loader did not raise, and gave something else than the file's author meant."""

    flaw: Flaw


@dataclass(frozen=True)
class SplitFiles:
    """The files that were loaded into one split."""

    split: str
    paths: tuple[str, ...]


@dataclass(frozen=True)
class AbsentColumns:
    """None of the `wanted` sets of columns is whole."""

    present: tuple[str, ...]
    wanted: tuple[tuple[str, ...], ...]
    location: str | None
    fallback: str | None = None
    """The column that the run takes instead, without a word."""
