"""Ranks that the others wait for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stall:
    """Some ranks have not entered a collective that others entered `seconds` ago."""

    ranks: tuple[int, ...]
    waiting: int
    seconds: float
    timeout: float
    """The backend's patience."""
    stack: tuple[str, ...]
    """Of the first of `ranks`, innermost call last. Empty if its process does not answer."""
    location: str | None
