"""Summarizes a tokenizer. A fast one keeps the settings of its last call, so training calls these in a dry run."""

import json
from collections.abc import Collection
from hashlib import sha256
from itertools import takewhile
from typing import Any

from trainguard.records.model import source_of
from trainguard.records.record import Tokens

SENTENCE = "The keeper's 2 lamps,\nlit at Dusk."
CONVERSATION = [
    {"role": "user", "content": "Question"},
    {"role": "assistant", "content": "Answer"},
    {"role": "user", "content": "Another question"},
]
_SPECIAL = ("bos", "eos", "unk", "sep", "cls", "mask", "pad")


def read_tokens(tokenizer: Any, texts: list[str]) -> Tokens:
    template = getattr(tokenizer, "chat_template", None)
    return Tokens(
        source=source_of(getattr(tokenizer, "name_or_path", "")),
        size=len(tokenizer),
        special={f"{kind}_token": getattr(tokenizer, f"{kind}_token_id", None) for kind in _SPECIAL},
        added={str(token): int(number) for number, token in getattr(tokenizer, "added_tokens_decoder", {}).items()},
        texts=texts,
        ids=[list(map(int, tokenizer(text)["input_ids"])) for text in texts],
        template=sha256(json.dumps(template, sort_keys=True).encode()).hexdigest() if template else None,
        rendered=_rendered(tokenizer) if template else None,
    )


def special_ids(tokenizer: Any) -> set[int]:
    added = getattr(tokenizer, "added_tokens_decoder", {})
    special = {int(number) for number, token in added.items() if getattr(token, "special", False)}
    return (special | set(tokenizer.all_special_ids)) - {tokenizer.unk_token_id} | {tokenizer.eos_token_id} - {None}


def endings(targets: list[list[int]], special: Collection[int], blank: Collection[int] = ()) -> list[list[int]]:
    """The special tokens that most rows end in. Chunks of continuous text end in one only by chance."""
    tails = (takewhile(lambda token: token in special or token in blank, reversed(row)) for row in targets)
    runs = [run for tail in tails if (run := tuple(dict.fromkeys(t for t in tail if t in special))[::-1])]
    common = [run for run in dict.fromkeys(runs) if 4 * runs.count(run) >= len(runs)]
    return list(map(list, common)) if 2 * len(runs) >= len(targets) else []


def _rendered(tokenizer: Any) -> str | None:
    try:
        return str(tokenizer.apply_chat_template(CONVERSATION, tokenize=False, add_generation_prompt=True))
    except Exception:  # A template may refuse any conversation.
        return None
