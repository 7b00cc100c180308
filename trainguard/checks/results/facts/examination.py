"""What `verify` finds when it gives the saved model other rows' inputs, and when it lets it generate."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from math import sqrt
from statistics import fmean, stdev
from typing import Literal, NamedTuple

from trainguard.core.results.log import Results

MIN_ROWS, MIN_ANSWERS = 8, 6
"""Fewer cannot be judged."""
CLEAR, INPUT_USE_ERRORS = 3.0, 2.3
"""The standard errors that make it clear, and likely, that a model uses its input."""
# Losses that differ by less than this are equal but for rounding.
_ROUNDING = 1e-5
_MAX_PERIOD, _MIN_REPEATS, _MIN_LOOP = 32, 3, 12
_COPIED, _COVERED = 0.8, 0.7
_FEW_CUT = 0.25

Defect = Literal["empty", "copy", "loop", "endless", "same"]


@dataclass(frozen=True)
class Swaps:
    """The loss of each row's target after its own input, and after the inputs of rows that have other targets."""

    own: tuple[float, ...]
    others: tuple[tuple[float, ...], ...]
    alike: float = 0.0
    """The chance that two rows have the same target."""

    def __len__(self) -> int:
        return len(self.own)

    @cached_property
    def gains(self) -> list[float]:
        return [fmean(others) - own for own, others in zip(self.own, self.others, strict=True)]

    @property
    def gain(self) -> float:
        return fmean(self.gains)

    @property
    def gain_error(self) -> float:
        return stdev(self.gains) / sqrt(len(self)) / (1 - self.alike) if len(self) > 1 else float("inf")

    @cached_property
    def share(self) -> float:
        """How often a row's own input gives the lower loss. It is 0.5 for a model that ignores its input."""
        pairs = zip(self.own, self.others, strict=True)
        return fmean(fmean(0.5 if abs(x - own) < _ROUNDING else x > own for x in others) for own, others in pairs)

    @property
    def error(self) -> float:
        """The share's standard error for such a model. Rows that have the same target are not independent."""
        return sqrt(((1 - self.alike) ** -2 + 2 / fmean(map(len, self.others))) / (12 * len(self)))

    def shows_use(self, errors: float = CLEAR) -> bool:
        by_size = self.share > 0.5 and self.gain > max((errors + 1) * self.gain_error, _ROUNDING)
        return by_size or self.share - 0.5 > errors * self.error


@dataclass
class InputUse:
    results: Results
    noun: str
    """What the input is: `prompt`, `image`, `audio` or `input`."""
    trained: Swaps
    held_out: bool = True
    has_head: bool = False
    """The model picks classes or values, and does not write."""
    target_tokens: float = 0.0
    base: Swaps | None = None
    trained_on_training: Swaps | None = None
    """This and the next are measured only where the held-out rows raise a doubt."""
    base_on_training: Swaps | None = None
    recorded: Results | None = None


class Written(NamedTuple):
    """An answer, without special tokens."""

    ids: tuple[int, ...]
    text: str
    stopped: bool | None = True
    """None if the wanted answer is too long to tell."""
    is_cut: bool = False
    """The time or the model's positions ran out before it could show what it is like."""


@dataclass(frozen=True)
class Answers:
    """One to each of some different prompts."""

    each: tuple[Written, ...]
    prompts: tuple[tuple[int, ...], ...]
    """Empty ones for images and audio."""

    def __len__(self) -> int:
        return len(self.each)

    @property
    def are_cut(self) -> bool:
        """Good answers may all begin alike, or with a line break, and no answer begins with a loop."""
        return sum(answer.is_cut for answer in self.each) > _FEW_CUT * len(self)

    @cached_property
    def marks(self) -> dict[Defect, list[bool]]:
        """Which answers have each defect. `endless` leaves out those of which it is not known."""
        texts = Counter(answer.text.strip() for answer in self.each)
        common, count = texts.most_common(1)[0]
        seen = Counter(token for prompt in self.prompts for token in set(prompt))
        own = [{token for token in prompt if seen[token] <= max(len(self) / 2, 1)} for prompt in self.prompts]
        return {
            "empty": [not answer.text.strip() for answer in self.each],
            "copy": list(map(_copies, self.each, self.prompts, own)),
            "loop": [_loops(answer.ids) for answer in self.each],
            "endless": [not answer.stopped for answer in self.each if answer.stopped is not None],
            "same": [count > 1 and answer.text.strip() == common for answer in self.each],
        }

    def share(self, defect: Defect) -> float | None:
        return fmean(marks) if (marks := self.marks[defect]) else None


@dataclass
class Generated:
    results: Results
    trained: Answers
    wanted: Answers
    base: Answers | None = None
    limit: int = 0
    """The most tokens that an answer could have."""
    loss: float | None = None
    """The saved model's, on the wanted answers."""
    base_is_pretrained: bool = False
    continues_text: bool = False
    """The rows have no prompts, so the model was given the first half of each."""
    wanted_ends: bool = True
    """Whether most wanted answers end in a special token."""
    unheeded_end: str | None = None
    """That token, if generation does not stop at it."""


def _phrases(ids: tuple[int, ...]) -> set[tuple[int, ...]]:
    return set(zip(ids, ids[1:], ids[2:], strict=False))


def _copies(answer: Written, prompt: tuple[int, ...], own: set[int]) -> bool:
    """`own` are the tokens of the prompt that are not its template's."""
    written = _phrases(answer.ids)
    if len(written) < 2 or not own:
        return False
    is_copied = len(written & _phrases(prompt)) >= _COPIED * len(written)
    return is_copied and len(own.intersection(answer.ids)) >= _COVERED * len(own)


def _loops(ids: tuple[int, ...]) -> bool:
    """Whether it ends in a phrase that is repeated over and over."""
    sizes = ((period, max(_MIN_REPEATS * period, _MIN_LOOP)) for period in range(1, _MAX_PERIOD + 1))
    return any(len(ids) >= size and ids[-size:-period] == ids[period - size :] for period, size in sizes)
