"""Finds the parts of conversations that a chat template leaves out: those that can be changed to no effect."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from trainguard.checks.data.facts import DroppedContent

Chat = list[dict[str, Any]]
Row = dict[str, Any]
Render = Callable[[Row, Chat], str]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_THOUGHT = re.compile(r"(?:<think>|^)\s*+(?!<think>)(\S.*?)\s*</think>", re.DOTALL)
_MARK = "?!"


class _Part(NamedTuple):
    kind: Any
    text: str
    row: Row
    chat: Chat
    """The row and the conversation with this part changed."""
    key: str | None = None


def texts_of(chat: Chat) -> frozenset[str]:
    return frozenset(value for message in chat for value in message.values() if isinstance(value, str))


def shape_of_content(chat: Chat, row: Row) -> tuple[bool, bool]:
    return bool(row.get("tools")), "</think>" in str(chat[-1].get("content"))


def read_dropped_content(
    trials: list[tuple[int, Chat, Row]], render: Render, lacks_system: bool
) -> Iterator[DroppedContent]:
    dropped: dict[Any, tuple[int, Chat, Row, _Part]] = {}
    shown = set()
    for number, chat, row in trials:
        with suppress(Exception):  # A conversation that the template refuses has a finding of its own.
            text = render(row, chat)
            for part in _parts(chat, row):
                if part.kind == "system" and not lacks_system:
                    continue
                if render(part.row, part.chat) != text or (part.kind != "system" and _is_repeated(part, chat)):
                    shown.add(part.kind)
                else:
                    dropped.setdefault(part.kind, (number, chat, row, part))
    if kinds := [kind for kind in ("tool calls", "reasoning", "tools", "system") if kind in dropped.keys() - shown]:
        number, chat, row, part = dropped[kinds[0]]
        read_key = _key_that_is_read(chat, row, render) if part.kind == "reasoning" else None
        yield DroppedContent(tuple(kinds), number, texts_of(chat), part.text, part.key, read_key)  # type: ignore[arg-type]


def _parts(chat: Chat, row: Row) -> Iterator[_Part]:
    tools = json.loads(row["tools"]) if isinstance(row.get("tools"), str) and row["tools"] else row.get("tools")
    if tools:
        yield _Part("tools", _name_of(tools[0]), row | {"tools": None}, chat)
    last_question = max((at for at, message in enumerate(chat) if message.get("role") == "user"), default=-1)
    for at, message in enumerate(chat):
        for kind, text, change, key in _changes(message, is_answer=at > last_question):
            yield _Part(kind, text, row, [*chat[:at], message | change, *chat[at + 1 :]], key)


def _changes(message: dict[str, Any], *, is_answer: bool) -> Iterator[tuple[str, str, dict[str, Any], str | None]]:
    """Templates leave out the reasoning of earlier turns by design, so only that of the last answer is tried."""
    content = message.get("content")
    if message.get("role") == "system" and isinstance(content, str) and content.strip():
        yield "system", content, {"content": content + _MARK}, None
    if isinstance(calls := message.get("tool_calls"), list) and calls:
        name = _name_of(calls[0])
        renamed = {"name": name + _MARK}
        call = calls[0] | ({"function": calls[0]["function"] | renamed} if calls[0].get("function") else renamed)
        yield "tool calls", name, {"tool_calls": [call, *calls[1:]]}, None
    for key in REASONING_KEYS if is_answer else ():
        if isinstance(thought := message.get(key), str) and thought.strip():
            yield "reasoning", thought.strip(), {key: thought + _MARK}, key
    if is_answer and isinstance(content, str) and "</think>" in content and (found := _THOUGHT.search(content)):
        yield "reasoning", found[1], {"content": content[: found.end(1)] + _MARK + content[found.end(1) :]}, "content"


def _name_of(tool: Mapping[str, Any]) -> str:
    return str((tool.get("function") or tool).get("name"))


def _is_repeated(part: _Part, chat: Chat) -> bool:
    """Data for a template without tools may spell them out in its messages, and keep the columns beside them."""
    roles = ("system", "developer", "user") if part.kind == "tools" else ("assistant",)
    texts = [str(message.get("content")) for message in chat if message.get("role") in roles]
    if part.kind == "reasoning":
        return part.key != "content" and any(part.text in text for text in texts)
    return any(re.search(rf"""["']{re.escape(part.text)}["']|\b{re.escape(part.text)}\(""", text) for text in texts)


def _key_that_is_read(chat: Chat, row: Row, render: Render) -> str | None:
    for key in REASONING_KEYS:
        with suppress(Exception):
            if f"Thought{_MARK}" in render(row, [*chat[:-1], chat[-1] | {key: f"Thought{_MARK}"}]):
                return key
    return None
