"""Many of the targets, or most of the inputs, are the unknown token.

Why: the tokenizer's vocabulary does not cover this script, or this letter case. The model learns to generate `<unk>`,
or sees almost nothing of the text. The rule reads the first 64 rows, or 3 batches if that is more. It warns at 32
unknown tokens if they are 5% of the targets or 50% of the inputs.

Example:
    AutoTokenizer.from_pretrained("google-t5/t5-small")("你好")   # its vocabulary has no Chinese

Fix: use a model whose tokenizer covers the text, or normalise the text as the vocabulary expects.

Quiet for: a rare unknown token; an unknown token that is also the pad, BOS or stop token.
"""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from trainguard.checks.labels.rules._tokens import describe_token, is_past_first_rows, pad_id, quote_around, stop_ids
from trainguard.core.facts.supervision import Supervision
from trainguard.core.rule import DONE, Findings, Need, Rule, Setup

MIN_TARGET_SHARE, MIN_INPUT_SHARE, MIN_UNKNOWN_TOKENS = 0.05, 0.5, 32


@dataclass
class Tally:
    """Each counts the "targets" and the "inputs"."""

    unknown: Counter[str] = field(default_factory=Counter)
    tokens: Counter[str] = field(default_factory=Counter)


def _has_unknown_token(setup: Setup) -> bool:
    if (tokenizer := setup.tokenizer) is None:
        return False
    return tokenizer.unknown_id not in (None, pad_id(setup), tokenizer.bos_id, *stop_ids(setup))


_HAS_UNKNOWN_TOKEN = Need(_has_unknown_token, "there is no tokenizer with a separate unknown token")

RULE = Rule(__name__, __doc__, "warning", state=Tally, needs=(_HAS_UNKNOWN_TOKEN,))


def judge(supervision: Supervision, setup: Setup, tally: Tally) -> Findings:
    if is_past_first_rows(supervision):
        yield DONE
        return
    assert setup.tokenizer is not None
    sides = [("targets", MIN_TARGET_SHARE, supervision.written(setup.model.vocabulary))]
    sides += [] if supervision.ids is None else [("inputs", MIN_INPUT_SHARE, (supervision.ids, supervision.real))]
    for side, share, found in sides:
        if found is None:
            continue
        tokens, counted = found
        is_unknown = (tokens == setup.tokenizer.unknown_id) & counted
        tally.unknown[side] += int(np.count_nonzero(is_unknown))
        tally.tokens[side] += int(np.count_nonzero(counted))
        count, total = tally.unknown[side], tally.tokens[side]
        if count >= max(MIN_UNKNOWN_TOKENS, share * total) and is_unknown.any():
            row, position = np.argwhere(is_unknown)[0]
            yield RULE.warning(
                f"The tokenizer's vocabulary does not cover the text: {count:,} of {total:,} {side} "
                f"({count / total:.0%}) are the unknown token {describe_token(setup, int(tokens[row, position]))}, "
                f"as in {quote_around(setup, tokens[row], position)}",
                fix="Use a model whose tokenizer covers this language, or normalise the text (for example, lower-case "
                "it) to match the vocabulary",
                rows=supervision.rows(is_unknown.any(axis=1)),
                evidence={"side": side, "unknown": count, "tokens": total},
            )
            yield DONE
            return
