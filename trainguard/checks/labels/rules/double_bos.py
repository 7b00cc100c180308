"""Rows start with two BOS tokens.

Why: a chat template writes BOS into the text, and tokenizing that text adds another. The model is then tuned on a
beginning that it never meets at inference.

Example:
    tokenizer(tokenizer.apply_chat_template(messages, tokenize=False))

Fix:
    tokenizer(text, add_special_tokens=False)

Quiet for: a BOS token that is also the pad token, under left padding.

Reports: https://github.com/huggingface/open-r1/pull/462, https://github.com/sgl-project/sglang/pull/888
"""

from dataclasses import dataclass

import numpy as np

from trainguard.checks.labels.rules._tokens import describe_token, pad_id, spell, stop_ids
from trainguard.core.facts.supervision import Supervision, run_length
from trainguard.core.rule import Findings, Rule, Setup

# Where BOS also separates documents or pads, two may meet by chance. The fault doubles it in nearly every row.
FEWEST_ROWS, SHARE = 2, 0.9


@dataclass
class Tally:
    rows: int = 0
    doubled: int = 0


RULE = Rule(__name__, __doc__, "warning", state=Tally)


def judge(supervision: Supervision, setup: Setup, tally: Tally) -> Findings:
    bos = setup.tokenizer.bos_id if setup.tokenizer else setup.model.bos_id
    if supervision.ids is None or bos is None or supervision.ids.shape[1] < 3:
        yield RULE.not_applicable("there are no rows of tokens, or no BOS token")
        return
    if bos == pad_id(setup) and supervision.mask is None:
        yield RULE.not_applicable("without a mask, a BOS token is the same as padding")
        return
    if np.count_nonzero(is_bos := supervision.ids == bos) < 2 or not (is_bos[:, 1:] & is_bos[:, :-1]).any():
        tally.rows += len(is_bos)
        return
    starts = np.minimum(run_length(~supervision.real), supervision.ids.shape[1] - 3)
    opening = np.take_along_axis(supervision.ids, starts[:, None] + np.arange(3), axis=1) == bos
    doubled = opening[:, 0] & opening[:, 1] & ~(opening[:, 2] & (bos == pad_id(setup)))
    doubled &= supervision.real.sum(axis=1) > 2
    tally.rows += len(doubled)
    tally.doubled += int(doubled.sum())
    ambiguous = not setup.tokenizer or bos == pad_id(setup) or bos in stop_ids(setup)
    if doubled.any() and (not ambiguous or tally.doubled >= max(FEWEST_ROWS, SHARE * tally.rows)):
        row = int(doubled.argmax())
        yield RULE.warning(
            f"{tally.doubled} of {tally.rows} rows start with {describe_token(setup, bos)} twice: "
            f"{spell(setup, supervision.ids[row, starts[row] : starts[row] + 8])}",
            fix="tokenize text that already has its special tokens with add_special_tokens=False",
            rows=supervision.rows(doubled),
            evidence={"bos_id": bos, "rows": tally.rows, "doubled": tally.doubled},
        )
