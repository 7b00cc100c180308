"""Finds where the answer begins in the tokens of a decoder's row, and what prompts have in common."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from trainguard.core.facts.batch import IGNORE
from trainguard.core.facts.setup import ModelFacts

NEARLY_ALL, MIN_ROWS, MAX_SHARED_TOKENS = 0.9, 8, 256
_MASK_KEYS = ("completion_mask", "assistant_masks")
_CLOSING_TOKENS = 3
"""A template may add a line break or an end-of-text token after the token that closes the answer."""


def trained_tokens(row: Mapping[str, np.ndarray]) -> np.ndarray | None:
    """For columns of one dimension. None if they do not say which tokens are trained."""
    for key in ("labels", *_MASK_KEYS):
        if key in row and row[key].shape == row["input_ids"].shape:
            return np.asarray(row[key] != (IGNORE if key == "labels" else 0))
    return None


def markup_of(tokenizer: Any, facts: ModelFacts) -> list[int]:
    """A decoder's added tokens that may open a turn, such as `<|im_start|>` and `[/INST]`."""
    added = getattr(tokenizer, "added_tokens_decoder", {}) if facts.causal else {}
    others = [getattr(tokenizer, f"{kind}_token_id", None) for kind in ("eos", "pad", "unk", "mask")]
    others += facts.stop_ids | facts.placeholder_ids
    tags = (int(number) for number, token in added.items() if str(token).startswith(("<", "[")) and str(token)[2:])
    return [number for number in tags if number not in others]


def answer_start(ids: np.ndarray, trained: np.ndarray | None, markup: Collection[int] = ()) -> int | None:
    """Where the last trained span begins. If the prompt is trained too, the position after the last markup token."""
    if trained is not None and len(starts := np.flatnonzero(trained[2:] & ~trained[1:-1])):
        return int(starts[-1]) + 2
    if len(markup) and len(marks := np.flatnonzero(np.isin(ids[1 : 1 - _CLOSING_TOKENS], list(markup)))):
        return int(marks[-1]) + 2
    return None


def separator(rows: Sequence[np.ndarray]) -> int | None:
    """The first token after the rows' common start that nearly every row has once, such as `Answer` in plain text."""
    if len(rows) < MIN_ROWS:
        return None
    start, end = len(shared_start(rows)), len(shared_start([row[::-1] for row in rows]))
    tokens, places = [], []
    for row in rows:
        values, first, counts = np.unique(row[start : len(row) - end], return_index=True, return_counts=True)
        tokens.append(values[counts == 1])
        places.append(first[counts == 1])
    values, inverse, counts = np.unique(np.concatenate(tokens), return_inverse=True, return_counts=True)
    if not (common := counts >= NEARLY_ALL * len(rows)).any():
        return None
    return int(values[common][(np.bincount(inverse, np.concatenate(places)) / counts)[common].argmin()])


def shared_start(rows: Sequence[np.ndarray]) -> list[int]:
    """The tokens that nearly all rows begin with. Empty if there are too few different rows to tell."""
    left = [row[:MAX_SHARED_TOKENS].tolist() for row in {row.tobytes(): row for row in rows}.values()]
    needed, found = max(NEARLY_ALL * len(left), MIN_ROWS), list[int]()
    while counts := Counter(row[len(found)] for row in left if len(row) > len(found)):
        ((token, count),) = counts.most_common(1)
        if count < needed:
            break
        left = [row for row in left if row[len(found) :][:1] == [token]]
        found.append(token)
    return found
