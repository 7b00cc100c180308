"""What the inputs of the training rows have in common: the tokens around a prompt, and the scale of pixels or audio."""

from collections.abc import Collection, Sequence

import numpy as np

from trainguard.core.facts.batch import is_labels_key
from trainguard.records.answers import NEARLY_ALL, answer_start, shared_start, trained_tokens
from trainguard.records.examples import first_rows
from trainguard.records.sections import Example, Moments

_MAX_VALUES, _MAX_COLUMNS = 1 << 14, 16


def prompt_edges(
    examples: Sequence[Example], has_answers: bool, markup: Collection[int]
) -> tuple[list[int], list[int]]:
    """What nearly all prompts begin and end with. `has_answers` says that a row's tokens go on after its prompt."""
    rows = [first_rows(example.columns) for example in examples]
    rows = [
        row for row in rows if "input_ids" in row and row["input_ids"].ndim == 1 and row["input_ids"].dtype.kind in "iu"
    ]
    whole = prompts = [row["input_ids"] for row in rows]
    if has_answers:
        starts = [answer_start(row["input_ids"], trained_tokens(row), markup) for row in rows]
        prompts = [ids[:start] for ids, start in zip(whole, starts, strict=True) if start]
    if len(prompts) < NEARLY_ALL * len(whole):
        return shared_start(whole), []
    return shared_start(prompts), shared_start([prompt[::-1] for prompt in prompts])[::-1]


def media_moments(examples: Sequence[Example]) -> dict[str, Moments]:
    found: dict[str, Moments] = {}
    for key, first in examples[0].columns.items() if examples else ():
        if first.dtype.kind not in "fu" or first.ndim < 2 or is_labels_key(key) or key.endswith(("mask", "_ids")):
            continue
        rows = [example.columns[key].reshape(-1) for example in examples if key in example.columns]
        values = np.concatenate([row[:: len(row) // _MAX_VALUES + 1 | 1] for row in rows]).astype(np.float64)
        if len(values := values[np.isfinite(values)]) and len(found) < _MAX_COLUMNS:
            figures = values.min(), values.max(), values.mean(), values.std()
            found[key[:200]] = Moments(list(first.shape[1:]), *map(float, figures))
    return found
