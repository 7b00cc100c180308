"""Keeps tokens and passwords out of all that trainguard prints or writes. Imports only the standard library.

A secret is known by its value, by its shape, or by the name in front of it.

A value counts only if it has at least 6 characters. Special tokens such as `eos_token` are not secrets, and in training
text only values and shapes count.
"""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Any

MASK = "***"
_SHORTEST = 6
"""A shorter value is masked only behind its name."""
_SHORTEST_PREFIX = 12
"""A message may have cut the value off."""
_DEEPEST = 8

_SECRET_NAME = re.compile(
    r"(^|_)(pass(word|wd|phrase)|secret|credentials?|authorization|webhook(_url)?"
    r"|(api|access|secret|private|account|license)_?key"
    r"|(hub|hf|auth|access|api|bearer|refresh|session|security|github|gh|bot|write|read)_?token)$|password$"
)
# In training, a token is more often a piece of text, and a key is a column.
_MAYBE_SECRET_NAME = re.compile(r"(^|_)(token|pass|auth|sig|signature)$|_key$")
_TOKENIZERS_NAME = re.compile(r"(bos|eos|eot|pad|unk|sep|cls|mask|image|video|audio|special|start|end|stop|per)_token$")
_NO_VALUE = re.compile(r"(?i:none|null|true|false|yes|no|\*+|\.\.\.|<.*>|\[[A-Z]+\])|\$.*|")
_LETTERS_AND_DIGITS = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=%~:!.-]+")
_SHAPES = re.compile(
    r"(?<![A-Za-z0-9])(?P<token>(?:hf_(?:oauth_)?|api_org_|gh[pousr]_)(?:[A-Za-z0-9]{30,}|[A-Za-z0-9]{8,}(?=\.\.\.))"
    r"|(?:github_pat_|glpat-|wandb_v1_|xox[abeprs]-|AIza)[\w-]{16,}|sk-[\w-]{32,}|A[KS]IA[A-Z0-9]{16}"
    r"|eyJ[\w-]{8,512}\.eyJ[\w-]+\.[\w-]*)"
    r"|://(?P<login>[^\s/?#'\"]{1,512})@"
    r"|(?:\bBearer|(?i:authorization)\W{1,4}(?:Basic|[Tt]oken)) (?P<header>[\w.~+/=-]{12,})"
    r"|(?:hooks\.slack\.com/\w+|discord(?:app)?\.com/api/webhooks)/(?P<hook>[\w/-]+)"
    r"|PRIVATE KEY-----(?P<pem>[^-]+)"
)
_NAME = re.compile(
    r"(?<![\w.-])(?P<dashes>-{0,2})(?P<name>[A-Za-z_][\w.-]{0,100}+)\\?['\"]?(?P<link> ?= ?|: ?|,? (?=\S))"
)
_VALUE = re.compile(r"[bru]?(?P<quote>\\?['\"])(?P<quoted>.{0,4096}?)(?:(?P=quote)|$)|(?P<bare>[^\s'\"]+)", re.M)
_TAIL = re.compile(r"\.\.\.[^\s'\"]+")
"""What follows where a message has left out the middle of a value."""
_remembered: set[str] = set()


def masked(text: str) -> str:
    return _masked(text, _known_values()) if len(text) >= _SHORTEST else text


def masked_data(data: Any) -> Any:
    """The same for each text in nested dicts, lists and tuples."""
    known = _known_values()

    def walk(value: Any, name: Any = "") -> Any:
        if isinstance(value, str):
            return MASK if name and _is_secret(str(name), value) else _masked(value, known)
        if type(value) is dict:
            return {walk(key): walk(item, key) for key, item in value.items()}
        return type(value)(map(walk, value)) if type(value) in (list, tuple) else value

    return walk(data)


def secrets_in(text: str) -> list[tuple[int, int]]:
    """Where training text holds a secret of a known value or shape. Names prove nothing there, as it may be code."""
    return [*_by_value(text, _known_values()), *_by_shape(text)]


def remember(settings: Mapping[Any, Any]) -> None:
    """From now on, the values of the secret ones among these settings are masked wherever they appear."""
    pending, seen = [("", settings, 0)], set()
    while pending:
        name, value, depth = pending.pop()
        if isinstance(value, str | int):
            _remembered.update([str(value)] if _is_secret(name, str(value)) else ())
        elif isinstance(value, Mapping | list) and depth < _DEEPEST and id(value) not in seen:
            seen.add(id(value))
            pairs = value.items() if isinstance(value, Mapping) else ((name, item) for item in value)
            pending += [(str(key), item, depth + 1) for key, item in pairs]


def _masked(text: str, known: frozenset[str]) -> str:
    found = _by_form(text) if len(text) > 1000 else _by_form_cached(text)
    parts, position = [], 0
    for start, end in sorted([*found, *_by_value(text, known)]):
        if start >= position:
            parts += [text[position:start], MASK]
        position = max(position, tail.end() if (tail := _TAIL.match(text, end)) else end)
    return "".join([*parts, text[position:]])


def _known_values() -> frozenset[str]:
    named = [(name, os.environ.get(name, "")) for name in list(os.environ) if _kind_of(name)]
    words = [str(word) for word in (*sys.orig_argv, *sys.argv)]
    named += [(name, value) for name, value in pairwise(words) if name.startswith("--")]
    named += [word.removeprefix("--set=").partition("=")[::2] for word in words if "=" in word]
    values = {value for name, value in named if not value.startswith("--") and _is_secret(name, value)}
    return frozenset(value.strip() for value in values | _remembered if len(value.strip()) >= _SHORTEST)


def _by_value(text: str, known: frozenset[str]) -> Iterator[tuple[int, int]]:
    for value in known:
        start = text.find(value[:_SHORTEST_PREFIX])
        while start >= 0:
            end = start + len(os.path.commonprefix([value, text[start : start + len(value)]]))  # noqa: RUF071
            if not (value.isalpha() and (text[start - 1 : start].isalpha() or text[end : end + 1].isalpha())):
                yield start, end
            start = text.find(value[:_SHORTEST_PREFIX], end)


def _by_form(text: str) -> list[tuple[int, int]]:
    return [*_by_shape(text), *_by_name(text)]


_by_form_cached = lru_cache(2048)(_by_form)


def _by_shape(text: str) -> Iterator[tuple[int, int]]:
    return (match.span(match.lastgroup or 0) for match in _SHAPES.finditer(text))


def _by_name(text: str) -> Iterator[tuple[int, int]]:
    """`--name value`, `name=value` and `name: value`, also as Python and JSON quote them."""
    end = 0
    for named in _NAME.finditer(text):
        link = named["link"].strip()
        if named.start() < end or not (link in ("=", ":") or named["dashes"]) or not _kind_of(named["name"]):
            continue
        if (found := _VALUE.match(text, named.end())) is None:
            continue
        start, end = found.span(found.lastgroup or 0)
        value = text[start:end]
        if found["bare"]:
            is_query = text[named.start() - 1 : named.start()] in ("?", "&")
            value = (value.partition("&")[0] if is_query else value).rstrip(",:;)]}`")
            end = start + len(value)
            is_prose = link == ":" and value.isalpha() and re.match(r" [a-z]", text[end : end + 2])
            if is_prose or value.startswith("--"):
                end = start
                continue
        if _is_secret(named["dashes"] + named["name"], value):
            yield start, end


def _is_secret(name: str, value: str) -> bool:
    is_file = value.startswith("/") and os.path.exists(value)  # noqa: PTH110 (Path.exists raises for a long name)
    if not (kind := _kind_of(name)) or _NO_VALUE.fullmatch(value) or is_file:
        return False
    if kind == "secret" or (name.lower().endswith("token") and (name.startswith("--") or name.isupper())):
        return True
    return len(value) >= (20 if name.lower().endswith("key") else 8) and bool(_LETTERS_AND_DIGITS.fullmatch(value))


@lru_cache(2048)
def _kind_of(name: str) -> str:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name[-100:]).lower()
    if _SECRET_NAME.search(words):
        return "secret"
    return "maybe" if _MAYBE_SECRET_NAME.search(words) and not _TOKENIZERS_NAME.search(words) else ""
