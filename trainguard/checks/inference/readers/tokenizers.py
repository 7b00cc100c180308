"""Compares a tokenizer with a record's, without changing the padding and truncation that it keeps between calls."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainguard.checks.inference.facts import Change
from trainguard.records.sections import Tokens

_SHOWN_IDS = 8
_SKIPPED = 2
"""The first word's tokens depend on `add_prefix_space`, which a tagger is trained with and a pipeline does without."""


def difference(tokenizer: Any, recorded: Tokens) -> Change | None:
    """The first recorded text that it encodes differently. The special tokens around a text are not compared."""
    for text, before in zip(recorded.texts, recorded.ids, strict=True):
        now = _encode(tokenizer, text)
        rest = now[_SKIPPED:] if len(now) > 2 * _SKIPPED else now
        if not any(before[start : start + len(rest)] == rest for start in range(len(before) + 1)):
            # Only the recorded ids have the special tokens that the tokenizer puts around a text.
            before = before[1:] if before[1:2] == now[:1] != before[:1] or before[:1] == before[1:2] else before
            before = before[:-1] if before[-2:-1] == now[-1:] else before
            first = next((place for place, token in enumerate(now) if token not in before[place : place + 3]), 0)
            return Change(text, before[first:][:_SHOWN_IDS], now[first:][:_SHOWN_IDS])
    return None


def load_fitting(sources: Iterable[str], recorded: Tokens) -> Any | None:
    """For a model that is watched without its tokenizer. Nothing is downloaded, and no custom code is run."""
    from transformers import AutoTokenizer

    for source in dict.fromkeys(sources):
        if not Path(source).is_dir() or (Path(source) / "tokenizer_config.json").is_file():
            with suppress(Exception):
                found = AutoTokenizer.from_pretrained(source, local_files_only=True, trust_remote_code=False)
                if difference(found, recorded) is None:
                    return found
    return None


def _encode(tokenizer: Any, text: str) -> list[int]:
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        return list(tokenizer.convert_tokens_to_ids(tokenizer.tokenize(text)))
    try:
        encoded = backend.encode(text, add_special_tokens=False)
    except Exception:  # Its last call may have left a truncation that needs a pair of texts.
        return []
    return [token for token, is_real in zip(encoded.ids, encoded.attention_mask, strict=True) if is_real]
