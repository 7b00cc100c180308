"""Tells a prompt's format from its content, and finds what a prompt lacks of it. White space is ignored."""

import re
from collections.abc import Sequence

from trainguard.checks.inference.facts import PromptFormat

_DATE = re.compile(r"\d+|Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec")
"""A chat template may print today's date."""
_CLOSED = re.compile(r"""(\n|[.?!:\uff1a\u3002]|[^\w\s,"'(-])[ \t]*$""")
_HEADING = re.compile(r"""(\w+\s*[:\uff1a]|[^\w\s.?!,"')\u3002\uff1f]+)\s*$""")
_BOUNDARY = re.compile(r"(?<=\n)|(?<=[.?!:]) |(?<=\w[>\]]) ")
_WIDTH, _CONTEXT = 96, 24


def squeezed(text: str) -> str:
    return "".join(_DATE.sub("0", text).split())


def start_parts(trained: PromptFormat, *, keeps_words: bool) -> list[str]:
    """Words after the last special token, line break or punctuation mark are content, such as `What is the`."""
    parts = _parts(trained.start, trained.tags)
    is_open = parts and parts[-1] not in trained.tags and not _CLOSED.search(parts[-1])
    if is_open and keeps_words and all(part in trained.tags for part in parts[:-1]):
        return [*parts[:-1], parts[-1].split()[0]]
    return parts[:-1] if is_open else parts


def end_parts(trained: PromptFormat) -> list[str]:
    """The first words are the end of the content, except for a heading such as `Answer:`."""
    parts = _parts(trained.end, trained.tags)
    if not parts or parts[0] in trained.tags or trained.end.lstrip(" ").startswith("\n"):
        return parts
    heading = _HEADING.search(parts[0])
    return [heading[0], *parts[1:]] if heading else parts[1:]


def answer_marker(trained: PromptFormat) -> list[str]:
    """From the token that closes the user's turn to the role that follows. The model may write the rest itself."""
    parts = end_parts(trained)
    closed = max((place for place, part in enumerate(parts) if part in trained.closing), default=0)
    opened = (place for place in range(closed + 1, len(parts)) if parts[place] in trained.tags)
    last = next(opened, len(parts))
    return parts[closed : last + (1 if parts[last + 1 : last + 2] and parts[last + 1] in trained.tags else 2)]


def lacking(parts: Sequence[str], text: str) -> list[str]:
    """The parts that the text does not have in this order."""
    rest, missing = squeezed(text), []
    for part in parts:
        _, found, after = rest.partition(squeezed(part))
        rest = after if found else rest
        missing += [] if found else [part]
    return missing


def not_reached(parts: Sequence[str], text: str) -> Sequence[str]:
    """Without the first parts, if the text ends in those."""
    ending = squeezed(text)
    return parts[max(count for count in range(len(parts)) if ending.endswith(squeezed("".join(parts[:count])))) :]


def both_sides(trained: str, here: str, marked: Sequence[str], *, at_end: bool = False, in_here: bool = False) -> str:
    """Two lines to compare, with a line of carets under the one that has the `marked` parts."""
    texts = [_escaped(trained), _escaped(here)]
    owner, wanted = texts[in_here], [_escaped(part.strip()) for part in marked]
    first = max((owner.rfind if at_end else owner.find)(wanted[0]), 0)
    last = max(owner.find(wanted[-1], first), first) + len(wanted[-1])
    begin = max(first - _CONTEXT, 0) if last > _WIDTH else 0
    other = max(len(texts[not in_here]) - _WIDTH, 0) if at_end else min(begin, max(len(texts[not in_here]) - _WIDTH, 0))
    shown = [_window(text, begin if place == in_here else other) for place, text in enumerate(texts)]
    lines = [f"training: {shown[0]}", f"here:     {shown[1]}"]
    indent = len("training: ") + first - begin + (3 if begin else 0)
    lines.insert(in_here + 1, " " * indent + "^" * (min(last, begin + _WIDTH) - first))
    return "\n" + "\n".join(lines)


def _parts(text: str, tags: Sequence[str]) -> list[str]:
    """Special tokens, lines, sentences, and markers such as `<review>` or `[SUM]` with the words before them."""
    tag = "|".join(map(re.escape, sorted(tags, key=len, reverse=True))) or r"(?!)"
    pieces = re.split(f"({tag})", text)
    parts = (part for piece in pieces for part in ([piece] if piece in tags else _BOUNDARY.split(piece)))
    return [part for part in parts if part.strip()]


def _escaped(text: str) -> str:
    return text.replace("\n", "\\n").replace("\t", "\\t")


def _window(text: str, begin: int) -> str:
    return f"{'...' if begin else ''}{text[begin : begin + _WIDTH]}{'...' if text[begin + _WIDTH :] else ''}"
