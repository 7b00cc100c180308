"""Hashes a row's input and its target apart, so that a comparison can say which of them has changed."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from hashlib import blake2b
from typing import Any

import numpy as np

from trainguard.core.facts.batch import is_labels_key
from trainguard.inspection.batch import PARTS
from trainguard.records.answers import NEARLY_ALL, answer_start, separator, trained_tokens

Row = dict[str, Any]
NO_TARGET = 0
_MAX_PATH = 1024
_MAX_VALUES = 1 << 15
"""Of a larger array, evenly spaced values are hashed."""
_TARGET_PREFIXES = ("chosen", "rejected", "completion", "answer", "response", "output", "target", "label")
_TARGET_ENDINGS = ("_positions", "tags", "summary", "highlights", "solution", "score", "transcription", "caption")
_TEXT_OF_MEDIA = ("text", "sentence", "transcript")
_DERIVED = ("mask", "masks", "position_ids", "token_type_ids", "offset_mapping", "length", "lengths", "word_ids")
_MEDIA_FILE = re.compile(r"(?:/|[A-Za-z]:[\\/])[^\n]{0,500}?([^/\\\n]+\.[A-Za-z]\w{1,4})")
_DIVIDERS = (
    re.compile(r"(?<!\w)\w{1,20}[:\uff1a]|<[^<>\s]{1,30}>|\[/?[A-Z]{1,20}\]|### \w{1,20}"),
    re.compile(r"[\n\t]|[-=]>?"),
)
"""What may stand between a prompt and its answer in one text: a heading or a tag, or else a line break or an arrow."""
_SEARCHED_ROWS, _SEARCHED_CHARS = 32, 8000


def raw_pair(row: Row) -> tuple[int, int] | None:
    """From the columns that are not yet numbers. None if it has no such input."""
    has_media = any(isinstance(value, dict) and "bytes" in value for value in row.values())
    inputs, targets = {}, {}
    for key, value in row.items():
        is_numeric = isinstance(value, np.ndarray)
        if _is_target(key, row) or (has_media and key in _TEXT_OF_MEDIA and not any(map(is_labels_key, row))):
            if not is_numeric or not value.ndim or ("input_ids" not in row and not key.endswith("_ids")):
                targets[key] = value
        elif (turn := _last_answer(value)) is not None and not any(_is_target(k, row) for k in _texts(row)):
            inputs[key], targets[key] = value[:turn], value[turn:]
        elif not is_numeric and value is not None:
            inputs[key] = value
    # TRL adds the rendered chat as `text`, which depends on the template.
    inputs = {key: inputs[key] for key in inputs.keys() & targets.keys()} or inputs
    return (digest(inputs), digest(targets) if targets else NO_TARGET) if inputs else None


def divided_pairs(rows: Sequence[Row]) -> list[tuple[int, int]] | None:
    """For one column of text, which is divided at the last heading that nearly all rows have, such as `Answer:`."""
    longest = max(rows[0], key=lambda key: len(value) if isinstance(value := rows[0][key], str) else 0, default="")
    texts = [text for row in rows if isinstance(text := row.get(longest), str)]
    searched = [text[-_SEARCHED_CHARS:] for text in texts[:: len(texts) // _SEARCHED_ROWS + 1]]
    for pattern in _DIVIDERS:
        counts = Counter(found for text in searched for found in dict.fromkeys(pattern.findall(text)))
        common = [found for found, count in counts.items() if count >= NEARLY_ALL * len(searched)]
        for divider in sorted(common, key=lambda found: -sum(text.rfind(found) for text in searched)):
            prompts, _, answers = zip(*(text.rstrip().rpartition(divider) for text in searched), strict=True)
            if len(set(prompts)) > 1 and len(set(answers)) > 1:
                parts = (text.rstrip().rpartition(divider) for text in texts)
                return [(digest(prompt), digest(answer)) for prompt, _, answer in parts]
    return None


def encoded_pairs(
    rows: Sequence[Row], *, causal: bool, markup: Collection[int], separates: bool = False
) -> list[tuple[int, int]] | None:
    """From the numeric columns. With `separates`, plain text is divided at a token that nearly all rows have."""
    numeric = [_numeric(row) for row in rows]
    texts = [row for row in numeric if causal and "input_ids" in row and row["input_ids"].ndim == 1]
    starts = {id(row): answer_start(row["input_ids"], trained_tokens(row), markup) for row in texts}
    if separates and not any(starts.values()) and (token := separator([r["input_ids"] for r in texts])) is not None:
        starts = {id(row): int((row["input_ids"] == token).argmax()) for row in texts if len(row["input_ids"])}
    pairs = []
    for row in numeric:
        targets = {key: value for key, value in row.items() if _is_target(key, row) and not key.endswith(_DERIVED)}
        inputs = {k: v for k, v in row.items() if k not in targets and v.ndim and not k.endswith(_DERIVED)}
        inputs.pop("decoder_input_ids", None)
        if start := starts.get(id(row)):
            has_labels = "labels" in row and row["labels"].shape == row["input_ids"].shape
            inputs["input_ids"] = row["input_ids"][:start]
            targets["labels"] = row["labels" if has_labels else "input_ids"][start:]
        if not inputs and not any(value.ndim for value in targets.values()):
            return None
        pairs.append((digest(inputs), digest(targets) if targets else NO_TARGET))
    return pairs


def without_padding(row: Row) -> Row:
    """For a dataset that was padded when it was tokenized."""
    mask = row.get("attention_mask")
    if not isinstance(mask, np.ndarray) or mask.ndim != 1 or mask.all():
        return row
    return {k: v[mask != 0] if isinstance(v, np.ndarray) and v.shape == mask.shape else v for k, v in row.items()}


def digest(value: Any) -> int:
    """It has 48 bits, which every reader of JSON keeps. The names of columns do not count."""
    state = blake2b(digest_size=6)
    _feed(state, value)
    return int.from_bytes(state.digest(), "little")


def _feed(state: Any, value: Any) -> None:
    if isinstance(value, np.ndarray):
        flat = value.reshape(-1)
        flat = flat[:: len(flat) // _MAX_VALUES + 1 | 1]
        with np.errstate(all="ignore"):
            state.update(b"[%d" % value.size + flat.astype("<f4" if value.dtype.kind == "f" else "<i8").tobytes())
    elif isinstance(value, str):
        # The folder of a dataset's files may have moved.
        file = _MEDIA_FILE.fullmatch(value) if len(value) <= _MAX_PATH else None
        state.update(b'"' + (file[1] if file else value).encode(errors="surrogatepass"))
    elif isinstance(value, bytes):
        state.update(value)
    elif isinstance(value, dict) and value.get("bytes") and "path" in value:
        _feed(state, value["bytes"])
    elif isinstance(value, dict | list):
        for item in [value[key] for key in sorted(value)] if isinstance(value, dict) else value:
            _feed(state, item)


def _numeric(row: Row) -> Row:
    return {key: value for key, value in row.items() if isinstance(value, np.ndarray)}


def _texts(row: Row) -> list[str]:
    return [key for key, value in row.items() if isinstance(value, str | list)]


def _is_target(key: str, row: Row) -> bool:
    if key.startswith(PARTS):  # In a tuple, the target usually comes last.
        return len(row) > 1 and key == next(reversed(row))
    return is_labels_key(key) or key.startswith(_TARGET_PREFIXES) or key.endswith(_TARGET_ENDINGS)


def _last_answer(value: Any) -> int | None:
    """Its place in a chat."""
    turns = value if isinstance(value, list) and all(isinstance(turn, dict) for turn in value) else ()
    roles = [role if isinstance(role := turn.get("role", turn.get("from")), str) else "" for turn in turns]
    return max((place for place, role in enumerate(roles) if role in ("assistant", "gpt", "model")), default=None)
