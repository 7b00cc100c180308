"""Renders one conversation of each shape with the real chat template, and checks that each message is rendered."""

import json
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

from trainguard.checks.data.facts import ChatMismatch, DroppedContent
from trainguard.checks.data.readers.chat_content import (
    Chat,
    read_dropped_content,
    shape_of_content,
    split_markers,
    texts_of,
)
from trainguard.compat.datasets_ import rows_of

MAX_TRIALS = 200

_CHAT_COLUMNS = ("messages", "prompt", "completion", "chosen", "rejected")
_COLUMNS = (*_CHAT_COLUMNS, "tools", "chat_template_kwargs")
_STANDARD_ROLES = ("system", "user", "assistant", "tool")
_ROLE_ALIASES = {
    **{role: role for role in _STANDARD_ROLES},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "chatbot", "ai", "model"), "assistant"),
}


def read_mismatches(
    dataset: Any, tokenizer: Any, template: str | None, text_column: str | None, columns: Collection[str] = _COLUMNS
) -> list[ChatMismatch | DroppedContent]:
    """Empty if the rows are not conversations, or there is no template. The trainer reads only these `columns`."""
    if not (source := template or getattr(tokenizer, "chat_template", None)):
        return []
    has_text = text_column in (dataset.column_names or ())
    shapes = _shapes(dataset, columns, split_markers(source))
    trials = [trial for trial in shapes if not has_text or "role" in trial[1][0]]
    has_assistant = any(message.get("role") == "assistant" for _, chat, _ in trials for message in chat)
    found: dict[tuple[str, str], tuple[int, Chat, str]] = {}
    shown = set()
    for number, chat, row in trials:
        for effect, name, cause in _effects(chat, partial(render, tokenizer, template, row)):
            if effect == "shown":
                shown.add(("dropped", name))  # A template may leave out some turns by design, such as old reasoning.
            else:
                found.setdefault((effect, name), (number, chat, cause))
    mismatches: list[ChatMismatch | DroppedContent] = []
    lacks_system = ("dropped", "system") not in shown and found.pop(("dropped", "system"), None) is not None
    for kind in ("rejected", "unread", "dropped", "copied"):
        if names := tuple(name for effect, name in found if effect == kind and (effect, name) not in shown):
            number, chat, cause = found[kind, names[0]]
            meant = tuple(_ROLE_ALIASES.get(name.strip().lower(), "") for name in names)
            meant = meant if all(meant) and meant != names else ()
            mismatches.append(ChatMismatch(kind, names, number, texts_of(chat), meant, cause, has_assistant))
    return [*mismatches, *read_dropped_content(trials, partial(render, tokenizer, template), lacks_system)]


def _shapes(dataset: Any, columns: Collection[str], markers: list[str]) -> Iterator[tuple[int, Chat, dict[str, Any]]]:
    """Each conversation with something new: a pair of consecutive roles, a set of keys, tools, or a marker."""
    seen: set[tuple[Any, ...]] = set()
    trials = 0
    for number, row in enumerate(_rows(dataset, columns)):
        for chat in _chats(row):
            roles = [str(message.get("role")) for message in chat]
            keys = (tuple(key for key, value in message.items() if value is not None) for message in chat)
            shape = {*zip(["", *roles], roles, keys, strict=False), shape_of_content(chat, row, markers)}
            if not seen >= shape:
                seen |= shape
                yield number, chat, row
                trials += 1
        if trials >= MAX_TRIALS:
            return


def _rows(dataset: Any, columns: Collection[str]) -> Iterator[dict[str, Any]]:
    for row in rows_of(dataset, columns):
        if not any(isinstance(row.get(name), list) for name in _CHAT_COLUMNS):
            return
        yield row


def _chats(row: dict[str, Any]) -> Iterator[Chat]:
    prompt = row["prompt"] if isinstance(row.get("prompt"), list) else []
    answers: list[str] = [name for name in ("completion", "chosen", "rejected") if name in row]
    if answers and isinstance(row.get("prompt"), str):
        return
    for name in answers or ["messages" if "messages" in row else "prompt"]:
        chat = row.get(name)
        if isinstance(chat, list) and chat and all(isinstance(message, dict) for message in prompt + chat):
            yield prompt + chat if answers else chat


def render(tokenizer: Any, template: str | None, row: dict[str, Any], chat: Chat) -> str:
    tools = json.loads(row["tools"]) if isinstance(row.get("tools"), str) else row.get("tools")
    options = {"chat_template": template, "tools": tools or None, **(row.get("chat_template_kwargs") or {})}
    return str(tokenizer.apply_chat_template(chat, tokenize=False, **options))


def _effects(chat: Chat, render: Any) -> Iterator[tuple[str, str, str]]:
    """Each effect, with the role or key that has it and the template's error message."""
    if any(message.get("role") is None for message in chat):
        foreign = (key for message in chat if message.get("role") is None for key in _text_keys(message))
        yield from (("unread", key, "") for key in foreign if key != "content")
        return
    roles = [str(message["role"]) for message in chat]
    unknown_keys = [key for message in chat if _lacks_content(message) for key in _text_keys(message)]
    try:
        text = render(chat)
    except Exception as error:  # A template can raise anything.
        cause = " ".join(str(error).split())[:200]
        yield from (("unread", key, cause) for key in unknown_keys)
        if not unknown_keys:
            yield from (
                ("rejected", role, cause) for role in [role for role in roles if role not in _STANDARD_ROLES] or roles
            )
        return
    for index, (role, message) in enumerate(zip(roles, chat, strict=True)):
        keys = _text_keys(message) if _lacks_content(message) else ["content"]
        changes = ({key: f"{message[key]} ?!"} for key in keys if isinstance(message.get(key), str))
        matters = [_differs(render, chat, index, change, text) for change in changes]
        if not matters or any(matters):
            yield "shown", role, ""
            meant = _ROLE_ALIASES.get(role.strip().lower(), role)
            if meant != role and _differs(render, chat, index, {"role": meant}, text, on_error=False):
                yield "copied", role, ""
        elif _lacks_content(message):
            yield from (("unread", key, "") for key in keys)
        else:
            yield "dropped", role, ""


def _differs(render: Any, chat: Chat, index: int, change: dict[str, str], text: str, on_error: bool = True) -> bool:
    try:
        return bool(render([*chat[:index], chat[index] | change, *chat[index + 1 :]]) != text)
    except Exception:
        return on_error


def _lacks_content(message: dict[str, Any]) -> bool:
    return message.get("content") is None and not message.get("tool_calls")


def _text_keys(message: dict[str, Any]) -> list[str]:
    return [key for key, value in message.items() if key != "role" and isinstance(value, str)]


def answer_start(tokenizer: Any, template: str | None, row: dict[str, Any]) -> int:
    """How many of a tokenized conversation's tokens come before its first answer. 0 if that is not known."""
    try:
        chat = row["messages"]
        first = [message.get("role") for message in chat].index("assistant")
        options = {**(row.get("chat_template_kwargs") or {}), "add_generation_prompt": True}
        text = render(tokenizer, template, row | {"chat_template_kwargs": options}, chat[:first])
        prompt = getattr(tokenizer, "tokenizer", tokenizer)(text, add_special_tokens=False, verbose=False)["input_ids"]
    except Exception:  # There may be no answer, and a template can raise anything.
        return 0
    pairs = list(zip(prompt, row["input_ids"], strict=False))
    return next((place for place, (own, stored) in enumerate(pairs) if own != stored), len(pairs))
