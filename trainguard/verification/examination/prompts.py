"""Finds where the answer is in a causal model's row: by its labels, the chat template, a heading or a separator."""

import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from trainguard.core.facts.answers import ANSWER_MARKER
from trainguard.records.answers import answer_start

Span = tuple[int, int]

_HEADING = re.compile(
    r"(?im)(^|\s)(response|answer|output|completion|summary|translation|solution|target|label|(?-i:A)) ?:(?=\s)"
)
_TURNS = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}]
_MOST = 0.8


def find_answers(
    rows: Sequence[tuple[list[int], list[bool]]], tokenizer: Any, ends: Collection[int], markup: Collection[int]
) -> list[Span | None]:
    """For the ids of each row, and which of them are trained: its first answer. None for a row without a prompt."""
    # The first token has no target, and some collators also mask a BOS.
    firsts = [trained.index(True) if any(trained) and not any(trained[:2]) else None for _, trained in rows]
    marked: list[int | None] = [None] * len(rows)
    if tokenizer is not None:
        marked = _after_markers([ids for ids, _ in rows], tokenizer, markup, headings=not any(firsts))
    found: list[Span | None] = []
    for (ids, trained), first, mark in zip(rows, firsts, marked, strict=True):
        start = mark if mark is not None and any(trained[mark : mark + 1]) else first
        if start is None:
            found.append(None)
        else:
            end = [*trained, False].index(False, start)
            found.append((start, next((at + 1 for at in range(start, end) if ids[at] in ends), end)))
    return found


def _after_markers(
    rows: list[list[int]], tokenizer: Any, markup: Collection[int], *, headings: bool
) -> list[int | None]:
    """A marker counts only if most rows have it."""
    texts = [tokenizer.decode(ids) for ids in rows]
    finders = [_finder_of_template(tokenizer), _finder(ANSWER_MARKER), _finder(_HEADING) if headings else None]
    for find in filter(None, finders):
        ends = list(map(find, texts))
        if sum(end is not None for end in ends) >= _MOST * len(rows):
            found = zip(rows, texts, ends, strict=True)
            return [None if end is None else _token_at(ids, text[:end], tokenizer) for ids, text, end in found]
    starts = [_after_separator(ids, tokenizer, markup) if headings else None for ids in rows]
    return starts if sum(start is not None for start in starts) >= _MOST * len(rows) else [None] * len(rows)


def _after_separator(ids: list[int], tokenizer: Any, markup: Collection[int]) -> int | None:
    """A BOS token, or one that follows an EOS token or is repeated, stands between packed documents instead."""
    if (start := answer_start(np.array(ids), None, markup)) is None:
        return None
    token = ids[start - 1]
    is_boundary = (
        token == tokenizer.bos_token_id or ids[start - 2] == tokenizer.eos_token_id or token in ids[: start - 1]
    )
    return None if is_boundary else start


def _finder(pattern: re.Pattern[str]) -> Callable[[str], int | None]:
    return lambda text: match.end() if (match := pattern.search(text, 1)) else None


def _finder_of_template(tokenizer: Any) -> Callable[[str], int | None] | None:
    if not getattr(tokenizer, "chat_template", None):
        return None
    try:
        prompt = tokenizer.apply_chat_template(_TURNS[:1], tokenize=False, add_generation_prompt=True)
        whole = tokenizer.apply_chat_template(_TURNS, tokenize=False)
    except Exception:  # A template may refuse any conversation.
        return None
    marker = (prompt if whole.startswith(prompt) else whole.rpartition("Answer")[0]).rpartition("Question")[2]
    # Decoding may add or drop spaces around special tokens.
    pattern = r"\s*".join(map(re.escape, _squeezed(marker))) + r"\b" * marker.rstrip()[-1:].isalnum()
    return _finder(re.compile(pattern)) if pattern else None


def _token_at(ids: list[int], prompt: str, tokenizer: Any) -> int:
    """The first token after this much of the row's text, and after any line breaks that follow it."""
    size = len(_squeezed(prompt))
    place = bisect_left(range(len(ids)), size, key=lambda count: len(_squeezed(tokenizer.decode(ids[:count]))))
    while place < len(ids) - 1 and "\n" in (text := tokenizer.decode(ids[place : place + 1])) and text.isspace():
        place += 1
    return place


def _squeezed(text: str) -> str:
    return "".join(text.split())
