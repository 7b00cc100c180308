"""The prompts and answers that a batch declares, whatever loss then reads them."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

ANSWER_MARKER = re.compile(
    r"<[^<>\s]{2,30}>\s?(assistant|model)\b|<\W?assistant\W?>|\[/INST\]|^###\s*(response|assistant)\b|(^|\s)assistant:",
    re.IGNORECASE | re.MULTILINE,
)
"""How chat formats hand the turn to the model."""


class Document(NamedTuple):
    """A row without its padding, or one part of a packed row."""

    ids: np.ndarray
    answer: np.ndarray
    """The places that its labels or its completion mask ask for."""
    rows: tuple[int, ...]


@dataclass(frozen=True)
class Documents:
    each: tuple[Document, ...]
    are_the_last: bool = False
    """No more will be read."""
