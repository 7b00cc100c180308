"""Rows spell out a special token's text in ordinary pieces.

Why: the text was tokenized before the token was added, or with `split_special_tokens`. At inference the same text
becomes the one token, which the model has never seen, and the stop token that generation waits for is never written.

Example:
    rows = dataset.map(tokenize)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|end|>"]})

Fix: add the tokens first, and tokenize anew (`load_from_cache_file=False`).

Quiet for: text that is about such tokens, in a few rows; markers that the tokenizer does not have as tokens.
"""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from trainguard.checks.labels.rules._tokens import is_past_first_rows, text_rows
from trainguard.core.facts.supervision import Supervision
from trainguard.core.rule import DONE, Findings, Rule, Setup

READ_ROWS, FEWEST_ROWS, SHARE = 16, 8, 0.75
# Markers stand at the ends of a row, and decoding costs time.
END_TOKENS = 256


@dataclass
class Tally:
    rows: int = 0
    split: Counter[int] = field(default_factory=Counter)


RULE = Rule(__name__, __doc__, "warning", state=Tally)


def judge(supervision: Supervision, setup: Setup, tally: Tally) -> Findings:
    if tally.rows >= READ_ROWS or is_past_first_rows(supervision):
        yield DONE
        return
    if not (tokenizer := setup.tokenizer) or not (rows := text_rows(supervision)):
        yield RULE.not_applicable("there are no rows of text, or no tokenizer")
        return
    markers = {i: text for i, text in tokenizer.added.items() if len(text) > 2 and text[0] in "<[" and text[-1] in ">]"}
    for row in rows[: READ_ROWS - tally.rows]:
        ids = np.concatenate([row[:END_TOKENS], row[END_TOKENS:][-END_TOKENS:]]).tolist()
        text = tokenizer.decode(i for i in ids if i not in tokenizer.added)
        tally.rows += 1
        tally.split.update(i for i, marker in markers.items() if marker in text and i not in ids)
    for token, count in tally.split.most_common(1):
        if count >= max(FEWEST_ROWS, SHARE * tally.rows):
            yield RULE.warning(
                f"{count} of {tally.rows} rows have the special token {markers[token]!r} split into ordinary pieces, "
                f"so its own id, {token}, is not trained",
                fix="add special tokens before tokenizing, tokenize anew, and leave split_special_tokens off",
                evidence={"token": markers[token], "id": token, "rows": count},
            )
            tally.rows = READ_ROWS
