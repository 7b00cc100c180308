"""The loss includes padding tokens.

Why: the model is trained to predict padding. That is easy, so the loss looks better than it is, and depends on the
lengths of the other rows in the batch. Padding is what the attention mask hides at either end of a row. If the mask
hides nothing, it is a final run of at least 3 pad tokens. In a decoder's labels 1 is enough, unless the pad token is
also a stop token.

Example:
    batch["labels"] = batch["input_ids"].clone()

Fix:
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)

Quiet for: a single trained stop token after the text; a loss that ignores padding itself.

Reports: https://github.com/01-ai/Yi/issues/110, https://github.com/meta-llama/llama-cookbook/issues/73
"""

import numpy as np

from trainguard.checks.labels.rules._tokens import is_packed, pad_id, quote_around, stop_ids, trailing, without_targets
from trainguard.core.facts.supervision import Supervision, run_length
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning")

# Without a mask, only a run of pad ids identifies padding. Text may end in one or two, if pad is also EOS.
MIN_PAD_RUN = 3


def judge(supervision: Supervision, setup: Setup) -> Findings:
    if supervision.trained is None or supervision.kind == "rows":
        yield without_targets(RULE, supervision)
        return
    tokens = supervision.batch.array("labels") if supervision.kind == "seq2seq" else supervision.ids
    if tokens is None or tokens.shape != supervision.trained.shape:
        return
    wrong = _padding(supervision, tokens, setup) & supervision.trained
    if np.count_nonzero(wrong):
        row, position = np.argwhere(wrong)[0]
        padding, targets = int(wrong.sum()), int(supervision.trained.sum())
        yield RULE.warning(
            f"The model is trained to predict padding: {padding} of the batch's {targets} targets are padding, as in "
            f"{quote_around(setup, tokens[row], position)}",
            fix="Mask the padding with labels[attention_mask == 0] = -100, "
            "or let DataCollatorForSeq2Seq pad the labels",
            rows=supervision.rows(wrong.any(axis=1)),
            evidence={"padding": padding, "targets": targets, "position": int(position)},
        )


def _padding(supervision: Supervision, tokens: np.ndarray, setup: Setup) -> np.ndarray:
    pad, width = pad_id(setup), tokens.shape[1]
    positions = np.arange(width)
    if supervision.kind != "seq2seq" and supervision.mask is not None and not supervision.mask.all():
        hidden = ~supervision.mask
        start, end = run_length(hidden)[:, None], width - trailing(hidden)[:, None]
        padding = (positions < start) | (positions >= end)
        if len(np.unique(tokens[padding])) > 1:
            padding &= tokens == pad  # The rest are real tokens that the mask hides: see attention-mask-wrong.
        return padding & ~((positions == end) & np.isin(tokens, list(stop_ids(setup))))
    if pad is None or not np.count_nonzero(tokens == pad) or is_packed(supervision):
        return np.zeros(tokens.shape, bool)
    run = trailing(tokens == pad)[:, None]
    is_stop = pad in stop_ids(setup)
    shortest = 1 if supervision.kind == "seq2seq" and not is_stop and setup.tokenizer else MIN_PAD_RUN
    return (positions >= width - run + is_stop) & (run >= shortest)
