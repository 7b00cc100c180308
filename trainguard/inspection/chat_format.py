"""Reads the chat format that a model was tuned on from its saved files, as a run may have replaced the tokenizer's."""

import json
import re
from pathlib import Path
from typing import Any

from trainguard.compat.transformers_.loading import saved_text
from trainguard.core.facts.answers import ANSWER_MARKER

_TURNS = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}]
_BASE_MODEL_NAME = re.compile(r"(^|[-_.])(base|pt)($|[-_.])", re.IGNORECASE)


def read_answer_marker(config: Any, tokenizer: Any) -> str | None:
    """The text before an answer in the model's saved template. None unless the model is known to be tuned on it.

    Some base models come with a template too, but do not stop at the token with which it ends an answer.
    """
    source = getattr(config, "__dict__", {}).get("_name_or_path")
    if not source or not hasattr(tokenizer, "apply_chat_template") or _BASE_MODEL_NAME.search(Path(source).name):
        return None

    def stored(name: str) -> str:
        return saved_text(source, name, getattr(config, "_commit_hash", None)) or ""

    try:
        template = stored("chat_template.jinja") or json.loads(stored("tokenizer_config.json"))["chat_template"]
        stops = json.loads(stored("generation_config.json") or stored("config.json"))["eos_token_id"]
        text = tokenizer.apply_chat_template(_TURNS, chat_template=template, tokenize=False)
        stop_tokens = tuple(tokenizer.convert_ids_to_tokens(stops if isinstance(stops, list) else [stops]))
        before, _, after = text.partition("Question")[2].rpartition("Answer")
        marker = ANSWER_MARKER.search(before) if after.lstrip().startswith(stop_tokens) else None
    except Exception:  # A file may be absent or hold anything, and a template may refuse any conversation.
        return None
    return marker[0].strip() if marker else None
