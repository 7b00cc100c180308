"""A real share of the targets, or most of the inputs, is the unknown token.

Why: the tokenizer has no pieces for this script, or for this case of the letters. The model learns to write `<unk>`,
or sees next to nothing of the text.

Example:
    AutoTokenizer.from_pretrained("google-t5/t5-small")("你好")   # its vocabulary has no Chinese

Fix: use a model whose tokenizer covers the text, or normalise the text as the vocabulary expects.

Quiet for: a rare unknown token, and one that doubles as the pad, start or stop token.
"""

from dataclasses import dataclass, field

import numpy as np

from trainguard.checks.labels.rules._tokens import around, describe_token, is_past_first_rows, pad_id, stop_ids
from trainguard.core.facts.supervision import Supervision
from trainguard.core.rule import DONE, Findings, Rule, Setup

TARGET_SHARE, INPUT_SHARE, FEWEST = 0.05, 0.5, 32


@dataclass
class Tally:
    seen: dict[str, tuple[int, int]] = field(default_factory=dict)
    told: bool = False


RULE = Rule(__name__, __doc__, "warning", state=Tally)


def judge(supervision: Supervision, setup: Setup, tally: Tally) -> Findings:
    if tally.told or is_past_first_rows(supervision):
        yield DONE
        return
    unknown = setup.tokenizer and setup.tokenizer.unknown_id
    if not setup.tokenizer or unknown in (None, pad_id(setup), setup.tokenizer.bos_id, *stop_ids(setup)):
        yield RULE.not_applicable("there is no tokenizer with an unknown token of its own")
        return
    sides = [("targets", TARGET_SHARE, supervision.written(setup.model.vocabulary))]
    sides += [] if supervision.ids is None else [("inputs", INPUT_SHARE, (supervision.ids, supervision.real))]
    for side, share, found in sides:
        if found is None:
            continue
        tokens, counted = found
        where, (before, total) = (tokens == unknown) & counted, tally.seen.get(side, (0, 0))
        count, total = tally.seen[side] = before + int(np.count_nonzero(where)), total + int(np.count_nonzero(counted))
        if count > before and count >= max(FEWEST, share * total):
            tally.told, (row, position) = True, np.argwhere(where)[0]
            yield RULE.warning(
                f"{count:,} of {total:,} {side} ({count / total:.0%}) are the unknown token "
                f"{describe_token(setup, int(tokens[row, position]))}"
                ", as the tokenizer's vocabulary lacks their characters: "
                f"{around(setup, tokens[row], position)}",
                fix="use a tokenizer that covers this text, or bring the text into the case and script that it has",
                rows=supervision.rows(where.any(axis=1)),
                evidence={"side": side, "unknown": count, "tokens": total},
            )
            return
