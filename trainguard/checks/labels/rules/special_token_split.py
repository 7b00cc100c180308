"""A special token's text is split into ordinary subwords.

Why: the text was tokenized before the token was added, or with `split_special_tokens`. At inference the same text
becomes a single token, which the model has never seen. If it is the stop token, the model never generates it. The rule
reads the first and last 256 tokens of the first 16 rows, and warns if at least 8 rows and 75% of those read split the
same token.

Example:
    rows = dataset.map(tokenize)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|end|>"]})

Fix: add the tokens first, then tokenize again (`load_from_cache_file=False`).

Quiet for: a few rows whose text mentions such a token; markers that are not tokens of the tokenizer.
"""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from trainguard.checks.labels.rules._tokens import HAS_TOKENIZER, is_past_first_rows, text_rows
from trainguard.core.facts.supervision import Supervision
from trainguard.core.rule import DONE, Findings, Rule, Setup

ROWS_TO_READ, MIN_ROWS, MIN_SHARE = 16, 8, 0.75
# Markers are near the ends of a row, and decoding is slow.
TOKENS_PER_END = 256


@dataclass
class Tally:
    rows: int = 0
    split: Counter[int] = field(default_factory=Counter)


RULE = Rule(__name__, __doc__, "warning", state=Tally, needs=(HAS_TOKENIZER,))


def judge(supervision: Supervision, setup: Setup, tally: Tally) -> Findings:
    if tally.rows >= ROWS_TO_READ or is_past_first_rows(supervision):
        yield DONE
        return
    if not (tokenizer := setup.tokenizer) or not (rows := text_rows(supervision)):
        yield RULE.not_applicable("the batches have no rows of tokens")
        return
    markers = {i: text for i, text in tokenizer.added.items() if len(text) > 2 and text[0] in "<[" and text[-1] in ">]"}
    for row in rows[: ROWS_TO_READ - tally.rows]:
        ids = np.concatenate([row[:TOKENS_PER_END], row[TOKENS_PER_END:][-TOKENS_PER_END:]]).tolist()
        text = tokenizer.decode(i for i in ids if i not in tokenizer.added)
        tally.rows += 1
        tally.split.update(i for i, marker in markers.items() if marker in text and i not in ids)
    for token, count in tally.split.most_common(1):
        if count >= max(MIN_ROWS, MIN_SHARE * tally.rows):
            yield RULE.warning(
                f"The special token {markers[token]!r} (id {token}) is not trained: in {count} of {tally.rows} rows "
                "its text is split into ordinary subwords",
                fix="Add special tokens before tokenizing, leave split_special_tokens off, and tokenize again with "
                "load_from_cache_file=False",
                evidence={"token": markers[token], "id": token, "rows": count},
            )
            yield DONE
