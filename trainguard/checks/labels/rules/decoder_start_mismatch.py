"""A decoder is trained from other opening tokens than generation starts it with.

Why: the model puts the start token before the labels itself. Labels that already begin with it teach the decoder to
follow it with itself, and Whisper's language token then comes a place too late. Or the config, the generation config
and the collator name different start tokens, and generation begins from one that was never trained.

Example:
    if (labels[:, 0] == tokenizer.bos_token_id).all():   # Whisper's labels begin with another token
        labels = labels[:, 1:]

Fix: cut `model.config.decoder_start_token_id` off the labels, and give the generation config the same start token.

Quiet for: BART's `</s><s>`; labels that begin with BOS; a language token in the start token's place.

Reports: https://github.com/yeyupiaoling/Whisper-Finetune/issues/110
"""

from trainguard.checks.labels.rules._tokens import describe_token, pad_id, stop_ids
from trainguard.core.facts.supervision import Supervision
from trainguard.core.rule import DONE, Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning", suppressed_by=("label-shift",))


def judge(supervision: Supervision, setup: Setup) -> Findings:
    if supervision.batch.number > 4:
        yield DONE
        return
    batch, model, tokenizer = supervision.batch, setup.model, setup.tokenizer
    if supervision.kind != "seq2seq" or (start := model.decoder_start) is None or "labels" not in batch.columns:
        yield RULE.not_applicable("no decoder is trained from a start token")
        return
    labels, given = batch.array("labels"), batch.columns.get("decoder_input_ids")
    if given is not None and given.high is not None and len(given.shape) == 2:
        firsts = set(batch.array("decoder_input_ids")[:, 0].tolist())
    else:
        firsts = {start if model.trained_start is None else model.trained_start}
    plain = {model.bos_id, pad_id(setup), *stop_ids(setup), *([tokenizer.bos_id] if tokenizer else [])}
    is_language = given is not None and (tokenizer is None or firsts <= tokenizer.added.keys() - plain)
    if start not in firsts and not is_language:
        yield RULE.warning(
            "the decoder is trained from the start token "
            f"{describe_token(setup, min(firsts))}, but generation starts it with "
            f"{describe_token(setup, start)}",
            fix=f"set model.generation_config.decoder_start_token_id = {min(firsts)}"
            if given is None
            else "leave decoder_input_ids out, so that the model makes them by shifting the labels",
            evidence={"trained": min(firsts), "generation": start},
        )
    elif (
        firsts == {start}
        and start not in plain
        and start != (tokenizer and tokenizer.cls_id)
        and (labels[:, 0] == start).all()
    ):
        yield RULE.warning(
            "the labels begin with the decoder's start token "
            f"{describe_token(setup, start)}, which the model puts before them "
            "too, so it is trained on that token twice, and generation gives it once",
            fix="cut model.config.decoder_start_token_id off the labels in the collator: labels = labels[:, 1:]",
            rows=batch.rows,
            evidence={"generation": start},
        )
