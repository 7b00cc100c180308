"""A fault from a public bug report, rebuilt as a small program that knows nothing of trainguard."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    program: Callable
    """`program(folder, faulty)` trains, and returns figures that show the harm. What it ships is `folder / "final"`."""
    url: str
    symptom: str
    """The words by which the report was found."""
    cause: str
    """A regular expression that a message about the cause would match, whatever its case."""

    @property
    def name(self):
        return self.program.__name__


def reported(url, *, symptom, cause):
    return lambda program: Case(program, url, symptom, cause)
