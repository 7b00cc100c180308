"""Facts about a whole data set."""

from dataclasses import dataclass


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
