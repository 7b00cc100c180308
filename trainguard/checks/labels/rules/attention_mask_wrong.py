"""The attention mask hides real tokens, is inverted, or leaves padding visible.

Why: the model then trains on a context that it never meets at inference. A mask computed as `input_ids != pad_id`
hides the end of every turn when the pad token is also the stop token, and one computed from the labels hides the
prompt.

Example:
    attention_mask = input_ids != tokenizer.pad_token_id   # with pad_token = eos_token

Fix: use the mask that the tokenizer returns, or build it from the rows' lengths: 1 for text, 0 for padding.

Quiet for: right padding in a causal model, which no real token can see; packed rows; models that take no mask.

Reports: https://github.com/locuslab/open-unlearning/issues/128, https://github.com/huggingface/trl/pull/6357
"""

import numpy as np

from trainguard.checks.labels.rules._tokens import around, is_packed, pad_id, stop_ids, trailing
from trainguard.core.facts.supervision import Supervision, run_length
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning")

# A single pad id at the edge of a row may be its BOS or EOS, or a token that MLM drew at random.
PAD_RUN = 2
_FROM_LENGTHS = "use the tokenizer's attention_mask, or build it from the rows' lengths: 1 for text, 0 for padding"


def judge(supervision: Supervision, setup: Setup) -> Findings:
    if supervision.ids is None or not setup.model.takes_mask or is_packed(supervision):
        yield RULE.not_applicable("the model gets no padded rows of tokens with a mask")
        return
    if supervision.mask is None and "attention_mask" in supervision.batch.columns:
        yield RULE.not_applicable("the attention mask does not have one entry a token")
        return
    hides = supervision.mask is not None and not supervision.mask.all()
    if fault := (_hidden_text if hides else _visible_padding)(supervision, supervision.ids, setup):
        what, wrong = fault
        row, position = np.argwhere(wrong)[0]
        yield RULE.warning(
            f"{what}: {around(setup, supervision.ids[row], position)}",
            fix=_FROM_LENGTHS,
            rows=supervision.rows(wrong),
            evidence={"tokens": int(wrong.sum()), "position": int(position)},
        )


def _hidden_text(supervision: Supervision, ids: np.ndarray, setup: Setup) -> tuple[str, np.ndarray] | None:
    pad, hidden = pad_id(setup), ~supervision.real
    text = hidden & (ids != pad)
    varied = len(np.unique(ids[text])) > 2  # Padding with some other id than the pad id is still padding.
    if varied and (ids[supervision.real] == pad).all():
        return "the attention mask is inverted: it is 0 on the text and 1 on the padding", text
    places = np.arange(ids.shape[1])
    before_text = places < ids.shape[1] - trailing(hidden)[:, None]
    if varied and not setup.tokenizer:
        # Made-up data may have random ids under its padding.
        text &= before_text | (supervision.trained if supervision.kind in ("causal", "tokens") else False)
    if varied and text.any():
        return f"the attention mask hides {text.sum()} tokens that are not padding", text
    # Padding between two parts of a row varies in length; a hidden stop token stands alone.
    holes = hidden & before_text & (places >= run_length(hidden)[:, None])
    if holes.any() and not (holes[:, 1:] & holes[:, :-1]).any() and np.isin(ids[holes], list(stop_ids(setup))).all():
        return "the attention mask hides stop tokens inside the text, because the pad token is the same", holes
    return None


def _visible_padding(supervision: Supervision, ids: np.ndarray, setup: Setup) -> tuple[str, np.ndarray] | None:
    if (pad := pad_id(setup)) is None or (supervision.mask is None and setup.custom_loss):
        return None
    is_pad, places = ids == pad, np.arange(ids.shape[1])
    if not np.count_nonzero(is_pad):
        return None
    left, right = run_length(is_pad)[:, None], trailing(is_pad)[:, None]
    has_other_use = pad in stop_ids(setup) or pad == setup.model.bos_id or not setup.tokenizer
    shortest = PAD_RUN + has_other_use
    visible = (places < left) & (left >= shortest) & (left < ids.shape[1])
    if setup.model.bidirectional:
        visible |= (places >= ids.shape[1] - right) & (right >= shortest)
    if not visible.any():
        return None
    state = "there is no attention mask" if supervision.mask is None else "the attention mask is all ones"
    return f"{state}, so real tokens attend to {visible.sum()} padding tokens", visible
