"""Rows start with two BOS tokens.

Why: a chat template writes BOS into the text, and tokenizing that text adds another. The model is then tuned on a
prefix that it never sees at inference. One such row is enough. If BOS is also the pad token or a stop token, or there
is no tokenizer, at least 2 rows and 90% of all rows must have it.

Example:
    tokenizer(tokenizer.apply_chat_template(messages, tokenize=False))

Fix:
    tokenizer(text, add_special_tokens=False)

Quiet for: left padding with a pad token that is also BOS.

Reports: https://github.com/huggingface/open-r1/pull/462, https://github.com/sgl-project/sglang/pull/888
"""

from dataclasses import dataclass

import numpy as np

from trainguard.checks.labels.rules._tokens import describe_token, pad_id, quote, stop_ids
from trainguard.core.facts.supervision import Supervision, run_length
from trainguard.core.rule import Findings, Need, Rule, Setup

# If BOS also separates documents or pads, two may meet by chance. The fault doubles it in nearly every row.
MIN_ROWS, MIN_SHARE = 2, 0.9


@dataclass
class Tally:
    rows: int = 0
    doubled: int = 0


def _bos_id(setup: Setup) -> int | None:
    return setup.tokenizer.bos_id if setup.tokenizer else setup.model.bos_id


_HAS_BOS = Need(lambda setup: _bos_id(setup) is not None, "there is no BOS token")

RULE = Rule(__name__, __doc__, "warning", state=Tally, needs=(_HAS_BOS,))


def judge(supervision: Supervision, setup: Setup, tally: Tally) -> Findings:
    bos = _bos_id(setup)
    if supervision.ids is None or bos is None or supervision.ids.shape[1] < 3:
        yield RULE.not_applicable("the batches have no rows of at least 3 tokens")
        return
    if bos == pad_id(setup) and supervision.mask is None:
        yield RULE.not_applicable("BOS is also the pad token, and there is no attention mask to tell them apart")
        return
    if np.count_nonzero(is_bos := supervision.ids == bos) < 2 or not (is_bos[:, 1:] & is_bos[:, :-1]).any():
        tally.rows += len(is_bos)
        return
    starts = np.minimum(run_length(~supervision.real), supervision.ids.shape[1] - 3)
    first_three = np.take_along_axis(supervision.ids, starts[:, None] + np.arange(3), axis=1) == bos
    doubled = first_three[:, 0] & first_three[:, 1] & ~(first_three[:, 2] & (bos == pad_id(setup)))
    doubled &= supervision.real.sum(axis=1) > 2
    tally.rows += len(doubled)
    tally.doubled += int(doubled.sum())
    ambiguous = not setup.tokenizer or bos == pad_id(setup) or bos in stop_ids(setup)
    if doubled.any() and (not ambiguous or tally.doubled >= max(MIN_ROWS, MIN_SHARE * tally.rows)):
        row = int(doubled.argmax())
        yield RULE.warning(
            f"Duplicate BOS token: {tally.doubled} of {tally.rows} rows start with {describe_token(setup, bos)} "
            "twice, as in "
            f"{quote(setup, supervision.ids[row, starts[row] : starts[row] + 8])}",
            fix="Pass add_special_tokens=False when you tokenize text that already has its special tokens",
            rows=supervision.rows(doubled),
            evidence={"bos_id": bos, "rows": tally.rows, "doubled": tally.doubled},
        )
