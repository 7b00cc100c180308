"""The decoder's start token differs between training and generation.

Why: the model prepends the start token to the labels itself. If the labels already begin with it, the decoder learns to
repeat it, and Whisper's language token comes one position too late. Or the config, the generation config and the
collator use different start tokens, so generation begins from one that was never trained. The rule reads the first 4
batches.

Example:
    if (labels[:, 0] == tokenizer.bos_token_id).all():   # Whisper's labels begin with another token
        labels = labels[:, 1:]

Fix: remove `model.config.decoder_start_token_id` from the start of the labels, and give the generation config the same
start token.

Quiet for: BART's `</s><s>`; labels that begin with BOS; a language token used as the start token.

Reports: https://github.com/yeyupiaoling/Whisper-Finetune/issues/110
"""

from trainguard.checks.labels.rules._tokens import describe_token, pad_id, stop_ids
from trainguard.core.facts.supervision import Supervision
from trainguard.core.rule import DONE, Findings, Need, Rule, Setup

BATCHES_TO_READ = 4

_HAS_START = Need(lambda setup: setup.model.decoder_start is not None, "the model has no decoder start token")

RULE = Rule(__name__, __doc__, "warning", needs=(_HAS_START,), suppressed_by=("label-shift",))


def judge(supervision: Supervision, setup: Setup) -> Findings:
    if supervision.batch.number > BATCHES_TO_READ:
        yield DONE
        return
    batch, model, tokenizer = supervision.batch, setup.model, setup.tokenizer
    if supervision.kind != "seq2seq" or (start := model.decoder_start) is None or "labels" not in batch.columns:
        yield RULE.not_applicable("the batches have no labels for a decoder")
        return
    labels, given = batch.array("labels"), batch.columns.get("decoder_input_ids")
    if given is not None and given.high is not None and len(given.shape) == 2:
        trained_starts = set(batch.array("decoder_input_ids")[:, 0].tolist())
    else:
        trained_starts = {start if model.trained_start is None else model.trained_start}
    standard = {model.bos_id, pad_id(setup), *stop_ids(setup), *([tokenizer.bos_id] if tokenizer else [])}
    is_language = given is not None and (tokenizer is None or trained_starts <= tokenizer.added.keys() - standard)
    if start not in trained_starts and not is_language:
        trained = min(trained_starts)
        yield RULE.warning(
            f"The decoder's start token differs between training and generation: training uses "
            f"{describe_token(setup, trained)}, and generate() uses {describe_token(setup, start)}",
            fix=f"Set model.generation_config.decoder_start_token_id = {trained}"
            if given is None
            else "Remove decoder_input_ids from the batch, so that the model builds them by shifting the labels",
            evidence={"trained": trained, "generation": start},
        )
    elif (
        trained_starts == {start}
        and start not in standard
        and start != (tokenizer and tokenizer.cls_id)
        and (labels[:, 0] == start).all()
    ):
        yield RULE.warning(
            "The decoder gets its start token twice in training, but once in generation: the labels begin with "
            f"{describe_token(setup, start)}, and the model prepends it again",
            fix="Remove model.config.decoder_start_token_id from the labels in the collator: labels = labels[:, 1:]",
            rows=batch.rows,
            evidence={"generation": start},
        )
