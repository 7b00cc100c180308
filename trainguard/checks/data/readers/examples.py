"""Reads whether the rows of a TRL trainer have answers to learn from, and whether their preferences agree."""

from collections import Counter
from itertools import islice
from typing import Any

from trainguard.checks.data.facts import Examples
from trainguard.checks.data.readers.chat_content import REASONING_KEYS
from trainguard.compat.datasets_ import rows_of

_PROMPT_ROLES = ("system", "developer", "user")


def read_examples(dataset: Any, args: Any, eos: str | None, max_rows: int) -> Examples | None:
    """Reads the first `max_rows` rows. None if the dataset has no answers, as with plain text."""
    is_supervised = hasattr(args, "dataset_text_field")
    names = ("messages",) if is_supervised else ("chosen", "rejected", "label")
    rows = list(islice(rows_of(dataset, ("prompt", "completion", *names)), max_rows))
    answer = next((name for name in ("chosen", "completion", "messages") if rows and name in rows[0]), None)
    if answer is None or hasattr(args, "lmbda"):  # In distillation, the student may generate the answers.
        return None
    unanswered, empty = [], []
    for number, row in enumerate(rows):
        value = row[answer]
        if isinstance(value, list) and all(isinstance(m, dict) and m.get("role") in _PROMPT_ROLES for m in value):
            unanswered.append(number)
        elif row.get("label", True) and _is_empty(value, eos):
            empty.append(number)
    labels = None
    if answer == "completion" and "label" in rows[0]:
        labels = Counter(row["label"] for row in rows_of(dataset, ["label"]))
    return Examples(len(rows), tuple(unanswered), tuple(empty), _contradicted(rows), labels, answer)


def _is_empty(answer: Any, eos: str | None) -> bool:
    if not isinstance(answer, list):
        return not str(answer or "").removesuffix(eos or "").strip()
    turns = [message for message in answer if isinstance(message, dict) and message.get("role") == "assistant"]
    parts = (turn.get(key) for turn in turns for key in ("content", "tool_calls", *REASONING_KEYS))
    return bool(turns) and not any(part.strip() if isinstance(part, str) else part for part in parts)


def _contradicted(rows: list[dict[str, Any]]) -> tuple[int, ...]:
    if "rejected" in rows[0] and "chosen" in rows[0]:
        preferences = [
            tuple(hash(repr((row.get("prompt"), row[side]))) for side in ("chosen", "rejected")) for row in rows
        ]
    elif "label" in rows[0] and "completion" in rows[0]:
        answers = [hash(repr((row.get("prompt"), row["completion"]))) for row in rows]
        preferences = [(answer, 0) if row["label"] else (0, answer) for answer, row in zip(answers, rows, strict=True)]
    else:
        return ()
    known = set(preferences)
    return tuple(
        index for index, (better, worse) in enumerate(preferences) if better != worse and (worse, better) in known
    )
