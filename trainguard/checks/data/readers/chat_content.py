"""Finds the parts of conversations that a chat template leaves out: changing them does not change the output."""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from trainguard.checks.data.facts import DroppedContent

Chat = list[dict[str, Any]]
Row = dict[str, Any]
Render = Callable[[Row, Chat], str]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_THOUGHT = re.compile(r"(?:<think>|^)\s*+(?!<think>)(\S.*?)\s*</think>", re.DOTALL)
_MARK = "?!"
_MARKUP = re.compile(r"<[^<>\s]*>|\[/?[A-Z_]+\]|◁[^◁▷]*▷")
_SPLIT_CALL = re.compile(r"""(?:split|partition)\(\s*(['"])(.+?)\1""")
_ANSWERING_ROLES = ("assistant", "model", "gpt")


class _Part(NamedTuple):
    kind: Any
    text: str
    row: Row
    chat: Chat
    """The row and the conversation with this part changed."""
    key: str | None = None


def texts_of(chat: Chat) -> frozenset[str]:
    return frozenset(value for message in chat for value in message.values() if isinstance(value, str))


def split_markers(template: Any) -> list[str]:
    """The strings at which the template may cut a message. They only select the conversations that are tested."""
    return ["</think>", *{found[2].replace("\\n", "\n") for found in _SPLIT_CALL.finditer(str(template))}]


def shape_of_content(chat: Chat, row: Row, markers: list[str]) -> tuple[bool, ...]:
    content = str(chat[-1].get("content"))
    return bool(row.get("tools")), *(marker in content for marker in markers)


def read_dropped_content(
    trials: list[tuple[int, Chat, Row]], render: Render, lacks_system: bool
) -> Iterator[DroppedContent]:
    dropped: dict[Any, tuple[int, Chat, Row, _Part]] = {}
    shown = set()
    for number, chat, row in trials:
        with suppress(Exception):  # `chat-role-unknown` reports a conversation that the template rejects.
            text = render(row, chat)
            for part in chain(_parts(chat, row), _cut_answer(chat, row, render, text)):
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
    last_question = max((index for index, message in enumerate(chat) if message.get("role") == "user"), default=-1)
    for index, message in enumerate(chat):
        for kind, text, change, key in _changes(message, is_answer=index > last_question):
            yield _Part(kind, text, row, [*chat[:index], message | change, *chat[index + 1 :]], key)


def _changes(message: dict[str, Any], *, is_answer: bool) -> Iterator[tuple[str, str, dict[str, Any], str | None]]:
    """Templates leave out the reasoning of earlier turns by design, so only that of the last answer is tested."""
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


def _cut_answer(chat: Chat, row: Row, render: Render, rendered: str) -> Iterator[_Part]:
    """The start of the last answer, if the rendered text has only its end, whatever marker it was cut at."""
    *earlier, answer = chat
    content = answer.get("content")
    if answer.get("role") not in _ANSWERING_ROLES or not isinstance(content, str) or "</think>" in content:
        return
    text = content.rstrip()
    kept_from = bisect_left(range(len(text)), True, key=lambda start: text[start:] in rendered)
    missing = max(_MARKUP.split(text[:kept_from]), key=lambda part: len(part.strip())).strip()
    # If a change at its end has no effect either, the whole message is left out, which `chat-role-unknown` reports.
    if re.search(r"\w", missing) and render(row, [*earlier, answer | {"content": content + _MARK}]) != rendered:
        middle = text.index(missing) + len(missing) // 2  # The ends may belong to a marker.
        changed = answer | {"content": content[:middle] + _MARK + content[middle:]}
        yield _Part("reasoning", missing, row, [*earlier, changed], "content")


def _name_of(tool: Mapping[str, Any]) -> str:
    return str((tool.get("function") or tool).get("name"))


def _is_repeated(part: _Part, chat: Chat) -> bool:
    """Data for a template without tools may write them into its messages, and still keep the columns."""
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
