"""The prompts and answers of a batch according to its labels, regardless of the loss."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

ANSWER_MARKER = re.compile(
    r"<[^<>\s]{2,30}>\s?(assistant|model)\b|<\W?assistant\W?>|\[/INST\]|^###\s*(response|assistant)\b|(^|\s)assistant:",
    re.IGNORECASE | re.MULTILINE,
)
"""The markers with which common chat formats start the assistant's turn."""


class Document(NamedTuple):
    """A row without its padding, or one part of a packed row."""

    ids: np.ndarray
    answer: np.ndarray
    """The positions that its labels or its completion mask mark as trained."""
    rows: tuple[int, ...]


@dataclass(frozen=True)
class Documents:
    each: tuple[Document, ...]
    are_the_last: bool = False
    """No more will be read."""
