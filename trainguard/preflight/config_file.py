"""Reads a YAML or JSON config, and remembers where each key came from."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from trainguard.preflight.errors import BadInput, cause, shortened

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 20_000
"""With aliases expanded."""

_JSON_TOKEN = re.compile(r'("(?:[^"\\]|\\.)*+"?)(\s*:)?|[][{}]', re.DOTALL)
_NOT_A_MAPPING = "a config must be a mapping of keys to values, such as `model_name_or_path: distilbert/distilgpt2`"


@dataclass(frozen=True)
class Entry:
    value: Any
    where: str
    """`file:line`, or the `--set` option."""
    spelling: str | None = None
    """A YAML scalar as it was written: `no` and `1.10` are text to a key that wants text."""


@dataclass
class Config:
    path: Path
    entries: dict[str, Entry] = field(default_factory=dict)
    shadowed: list[tuple[str, Entry]] = field(default_factory=list)
    """Entries that lost to a later one with the same key."""

    def where(self, *keys: str) -> str:
        """The place of the first of these keys that is given."""
        return next((self.entries[key].where for key in keys if key in self.entries), str(self.path))


def read_config(path: Path, overrides: Iterable[str] = ()) -> Config:
    """Parse the file, then apply each `KEY=VALUE` override. Raises `BadInput`."""
    config = Config(path)
    parse = _json_entries if path.suffix.lower() == ".json" else _yaml_entries
    for key, entry in parse(_text(path), path):
        if key in config.entries:
            config.shadowed.append((key, config.entries[key]))
        config.entries[key] = entry
    config.entries.update(map(_override, overrides))
    return config


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput("config", f"cannot read the config: {error.strerror}", str(path)) from None
    if len(data) > MAX_BYTES:
        raise BadInput("config", f"a config may have at most {MAX_BYTES // 1024} KiB", str(path))
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput("config", "this line is not UTF-8 text; save the file as UTF-8", f"{path}:{line}") from None
    if not text.strip():
        raise BadInput("config", "the config is empty", str(path))
    return text


def _json_entries(text: str, path: Path) -> Iterator[tuple[str, Entry]]:
    depth, line, position = 0, 1, 0
    keys = []
    for token in _JSON_TOKEN.finditer(text):
        line += text.count("\n", position, token.start())
        position = token.start()
        if not token[1]:
            depth += 1 if token[0] in "[{" else -1
            _limit_depth(depth, f"{path}:{line}")
        elif token[2] and depth == 1:
            keys.append((token[1], line))
    try:
        values = json.loads(text)
    except json.JSONDecodeError as error:
        found = text[error.pos : error.pos + 20].partition("\n")[0]
        message = f"not valid JSON: {error.msg}" + (f", found {found!r}" if found else "")
        raise BadInput("config", message, f"{path}:{error.lineno}") from None
    except ValueError as error:
        raise BadInput("config", f"not valid JSON: {cause(error)}", str(path)) from None
    if not isinstance(values, dict):
        raise BadInput("config", _NOT_A_MAPPING, str(path))
    for quoted, line in keys:
        key = json.loads(quoted)
        yield key, Entry(values[key], f"{path}:{line}")


def _yaml_entries(text: str, path: Path) -> Iterator[tuple[str, Entry]]:
    root = _compose(text, str(path))
    if not isinstance(root, yaml.MappingNode):
        raise BadInput("config", _NOT_A_MAPPING, str(path))
    own = {id(key) for key, _ in root.value}
    _construct(root, str(path))  # Resolves `<<` in place: the merged pairs come first.
    last = {str(key.value): key for key, _ in root.value}
    for key, value in root.value:
        if id(key) in own or last[str(key.value)] is key:
            yield str(key.value), _entry(value, f"{path}:{key.start_mark.line + 1}")


def _override(text: str) -> tuple[str, Entry]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not key or not equals:
        raise BadInput("config", f"--set takes KEY=VALUE, not {shortened(text)!r}")
    where = f"--set {key}"
    node = _compose(value, where)
    return key, Entry(None, where) if node is None else _entry(node, where)


def _entry(node: yaml.Node, where: str) -> Entry:
    return Entry(_construct(node, where), where, node.value if isinstance(node, yaml.ScalarNode) else None)


def _compose(text: str, source: str) -> yaml.Node | None:
    try:
        _limit_expansion(text, source)
        return yaml.compose(text, yaml.SafeLoader)
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise BadInput("config", f"not valid YAML: {error.reason}", f"{source}:{line}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        if (space := text.find(":\xa0")) >= 0:
            line = text.count("\n", 0, space) + 1
            message = "not valid YAML: a no-break space follows the colon; type a plain space"
            raise BadInput("config", message, f"{source}:{line}") from None
        raise _invalid_yaml(error, source) from None


def _construct(node: yaml.Node, source: str) -> Any:
    try:
        return yaml.SafeLoader("").construct_document(node)
    except Exception as error:  # PyYAML lets the errors of int(), date() and its look-ups through.
        raise _invalid_yaml(error, source) from None


def _invalid_yaml(error: Exception, source: str) -> BadInput:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        problem = shortened(str(error.problem), 200)
        if error.context and error.context_mark:
            problem = f"{error.context} (line {error.context_mark.line + 1}), {problem}"
        return BadInput("config", f"not valid YAML: {problem}", f"{source}:{error.problem_mark.line + 1}")
    return BadInput("config", f"not valid YAML: {cause(error)}", source)


def _limit_expansion(text: str, source: str) -> None:
    """Measure the document from the parser's events, so that nothing too large is ever built."""
    total = 0
    anchored: dict[str | None, tuple[int, int]] = {}  # size and height of each finished node
    unfinished: list[tuple[str | None, int]] = []  # anchor, and the total at its start
    heights = [0]
    for event in yaml.parse(text, yaml.SafeLoader):
        where = f"{source}:{event.start_mark.line + 1}" if event.start_mark else source
        if isinstance(event, yaml.CollectionStartEvent):
            unfinished.append((event.anchor, total))
            heights.append(0)
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unfinished.pop()
            height = heights.pop() + 1
            anchored[anchor] = total - start, height
            heights[-1] = max(heights[-1], height)
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in unfinished):
                raise BadInput("config", f"the alias *{event.anchor} contains itself", where)
            size, height = anchored.get(event.anchor, (1, 0))
            total += size
            heights[-1] = max(heights[-1], height)
        elif isinstance(event, yaml.ScalarEvent):
            total += 1
        _limit_depth(len(unfinished) + heights[-1], where)
        if total > MAX_VALUES:
            raise BadInput("config", f"a config may have at most {MAX_VALUES:,} values, with aliases expanded", where)


def _limit_depth(depth: int, where: str) -> None:
    if depth > MAX_DEPTH:
        raise BadInput("config", f"a config may be nested at most {MAX_DEPTH} deep", where)
