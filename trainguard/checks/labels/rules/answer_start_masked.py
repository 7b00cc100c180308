"""The mask of the prompt reaches into the answer.

Why: the prompt was tokenized alone to count its tokens. A trailing space is a token there, and in the whole text it
merges with the answer's first word. That word, which often is the whole decision, is then never trained.

Example:
    masked = len(tokenizer("Question: ...\\nAnswer: ").input_ids)
    ids = tokenizer("Question: ...\\nAnswer: " + answer).input_ids

Fix: end the prompt without the space, or tokenize the two parts apart and join their ids.

Quiet for: a template's own opening tokens, which are the same in every row.
"""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from trainguard.checks.labels.rules._tokens import is_past_first_rows, spell, without_targets
from trainguard.core.facts.setup import TokenizerFacts
from trainguard.core.facts.supervision import Supervision
from trainguard.core.rule import DONE, Findings, Rule, Setup

READ_ROWS, SHARE = 16, 0.8
# So many tokens before the first target are compared among the rows, and the marker ends at most 2 before it.
BEFORE, MOST_LOST = 8, 2


@dataclass
class Borders:
    rows: list[tuple[int, ...]] = field(default_factory=list)
    """The tokens before each row's first target, and that target."""
    examples: tuple[int, ...] = ()


RULE = Rule(__name__, __doc__, "warning", state=Borders)


def judge(supervision: Supervision, setup: Setup, borders: Borders) -> Findings:
    if len(borders.rows) >= READ_ROWS or is_past_first_rows(supervision):
        yield DONE
        return
    ids, trained, tokenizer = supervision.ids, supervision.trained, setup.tokenizer
    if supervision.kind != "causal" or ids is None or trained is None or supervision.cut:
        yield without_targets(RULE, supervision)
        return
    starts = trained.argmax(axis=1)
    has_prompt = (starts >= BEFORE) & supervision.real[np.arange(len(ids)), np.maximum(starts - BEFORE, 0)]
    if tokenizer is None or not has_prompt.any():
        yield RULE.not_applicable("no prompt is masked, or there is no tokenizer")
        return
    borders.rows += [
        tuple(ids[row, starts[row] - BEFORE : starts[row] + 1].tolist()) for row in np.flatnonzero(has_prompt)
    ]
    borders.examples += supervision.rows(has_prompt)
    if len(borders.rows) < READ_ROWS:
        return
    for lost in range(1, MOST_LOST + 1):
        if row := _inside_the_answer(borders.rows, BEFORE - lost, tokenizer):
            yield RULE.warning(
                f"the prompt's mask covers the first {'token' if lost == 1 else 'two tokens'} of each answer: after "
                f"{spell(setup, row[: BEFORE - lost])}, {spell(setup, row[BEFORE - lost : BEFORE])} has the label -100",
                fix="end the prompt without a trailing space, or tokenize prompt and answer apart and join their ids",
                rows=borders.examples,
                evidence={"masked_tokens": lost},
            )
            return


def _inside_the_answer(rows: list[tuple[int, ...]], start: int, tokenizer: TokenizerFacts) -> tuple[int, ...] | None:
    """A row in which an answer begins at `start`: after a marker that all rows share, with a word that they do not."""
    marker, count = Counter(row[start - 2 : start] for row in rows).most_common(1)[0]
    ending = tokenizer.decode(marker)
    if count < SHARE * len(rows) or not (
        marker[-1] in tokenizer.added or ending.rstrip(" ").endswith((":", "\n", "]", ">"))
    ):
        return None
    rows = [row for row in rows if row[start - 2 : start] == marker]
    words = [
        row
        for row in rows
        if row[start] not in tokenizer.added and tokenizer.decode(row[start : start + 1]).strip().isalnum()
    ]
    # A last field of the prompt is followed by a separator, which an answer's first word is not.
    is_field = all(row[BEFORE - 1] == rows[0][BEFORE - 1] for row in rows) or all(
        "\n" in tokenizer.decode(row[BEFORE:]) for row in rows
    )
    return words[0] if len(words) >= SHARE * len(rows) and not is_field else None
