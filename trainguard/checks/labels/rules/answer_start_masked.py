"""The prompt mask also covers the first tokens of each answer.

Why: the prompt was tokenized alone to count its tokens. There, a trailing space is a separate token; in the full text
it merges with the answer's first word. That word, which is often the whole decision, is then never trained. The rule
reads the first 16 rows that have at least 8 masked prompt tokens. It warns if 80% of them share a marker, such as
"Answer:", that is followed by a masked word, at most 2 tokens before the first target.

Example:
    masked = len(tokenizer("Question: ...\\nAnswer: ").input_ids)
    ids = tokenizer("Question: ...\\nAnswer: " + answer).input_ids

Fix: remove the trailing space from the prompt, or tokenize prompt and answer separately and concatenate the ids.

Quiet for: masked tokens after the marker that are the same in every row, as a template's are.
"""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from trainguard.checks.labels.rules._tokens import HAS_TOKENIZER, is_past_first_rows, quote, without_targets
from trainguard.core.facts.setup import TokenizerFacts
from trainguard.core.facts.supervision import Supervision
from trainguard.core.rule import DONE, Findings, Rule, Setup

ROWS_TO_READ, MIN_SHARE = 16, 0.8
# This many tokens before the first target are compared across rows.
PROMPT_TOKENS = 8
MAX_MASKED_TOKENS = 2


@dataclass
class Boundaries:
    rows: list[tuple[int, ...]] = field(default_factory=list)
    """The tokens before each row's first target, and that target."""
    examples: tuple[int, ...] = ()


RULE = Rule(__name__, __doc__, "warning", state=Boundaries, needs=(HAS_TOKENIZER,))


def judge(supervision: Supervision, setup: Setup, boundaries: Boundaries) -> Findings:
    if len(boundaries.rows) >= ROWS_TO_READ or is_past_first_rows(supervision):
        yield DONE
        return
    ids, trained, tokenizer = supervision.ids, supervision.trained, setup.tokenizer
    if supervision.kind != "causal" or ids is None or trained is None or supervision.cut:
        yield without_targets(RULE, supervision)
        return
    starts = trained.argmax(axis=1)
    has_prompt = (starts >= PROMPT_TOKENS) & supervision.real[
        np.arange(len(ids)), np.maximum(starts - PROMPT_TOKENS, 0)
    ]
    if tokenizer is None or not has_prompt.any():
        yield RULE.not_applicable("no row has a masked prompt")
        return
    boundaries.rows += [
        tuple(ids[row, starts[row] - PROMPT_TOKENS : starts[row] + 1].tolist()) for row in np.flatnonzero(has_prompt)
    ]
    boundaries.examples += supervision.rows(has_prompt)
    if len(boundaries.rows) < ROWS_TO_READ:
        return
    for lost in range(1, MAX_MASKED_TOKENS + 1):
        if row := _row_with_masked_word(boundaries.rows, PROMPT_TOKENS - lost, tokenizer):
            marker, masked = row[: PROMPT_TOKENS - lost], row[PROMPT_TOKENS - lost : PROMPT_TOKENS]
            yield RULE.warning(
                f"The prompt mask covers the first {'token' if lost == 1 else 'two tokens'} of each answer, so the "
                f"answer's first word is never trained: {quote(setup, masked)} has the label -100 "
                f"after {quote(setup, marker)}",
                fix="Remove the trailing space from the prompt, or tokenize prompt and answer separately and "
                "concatenate their ids",
                rows=boundaries.examples,
                evidence={"masked_tokens": lost},
            )
            return


def _row_with_masked_word(rows: list[tuple[int, ...]], start: int, tokenizer: TokenizerFacts) -> tuple[int, ...] | None:
    """A row in which an answer begins at `start`: after a marker that all rows share, with a word that they do not."""
    marker, count = Counter(row[start - 2 : start] for row in rows).most_common(1)[0]
    ending = tokenizer.decode(marker)
    if count < MIN_SHARE * len(rows) or not (
        marker[-1] in tokenizer.added or ending.rstrip(" ").endswith((":", "\n", "]", ">"))
    ):
        return None
    rows = [row for row in rows if row[start - 2 : start] == marker]
    words = [
        row
        for row in rows
        if row[start] not in tokenizer.added and tokenizer.decode(row[start : start + 1]).strip().isalnum()
    ]
    # The last field of a prompt is followed by a separator, unlike the first word of an answer.
    is_field = all(row[PROMPT_TOKENS - 1] == rows[0][PROMPT_TOKENS - 1] for row in rows) or all(
        "\n" in tokenizer.decode(row[PROMPT_TOKENS:]) for row in rows
    )
    return words[0] if len(words) >= MIN_SHARE * len(rows) and not is_field else None
