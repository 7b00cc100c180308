"""A base model generates from prompts that lack the BOS token which its tokenizer normally adds.

Why: a model that was pretrained with BOS at the start of every text may generate noise without it, and then earns no
reward. TRL leaves BOS to the chat template, and older releases add none to plain prompts. The rule reads the first 2
batches, and warns if no prompt of a batch has the token.

Example:
    tokenizer.chat_template = "{{ messages[0]['content'] }}"

Fix:
    tokenizer.chat_template = "{{ bos_token }}{{ messages[0]['content'] }}"

Quiet for: tokenizers that add no BOS; instruction-tuned models; supervised training, in which the model adapts.

Reports: https://github.com/huggingface/trl/issues/3520
"""

from trainguard.checks.labels.rules._tokens import HAS_TOKENIZER, describe_token, quote
from trainguard.core.facts.supervision import Supervision
from trainguard.core.rule import DONE, Findings, Need, Rule, Setup

_GENERATES = Need(lambda setup: setup.generates, "it checks trainers that generate from prompts, such as GRPO's")
_NOT_TUNED = Need(
    lambda setup: not setup.own_chat,
    "the model is instruction-tuned, so its chat template decides whether BOS is added",
)

RULE = Rule(__name__, __doc__, "warning", needs=(_GENERATES, _NOT_TUNED, HAS_TOKENIZER))


def judge(supervision: Supervision, setup: Setup) -> Findings:
    tokenizer, ids = setup.tokenizer, supervision.ids
    assert tokenizer is not None
    if supervision.kind != "prompts" or ids is None:
        yield RULE.not_applicable("the batches have no tokenized prompts")
    elif (bos := tokenizer.bos_id) is None or tokenizer.source("a")["input_ids"][:1] != [bos]:
        yield RULE.not_applicable("the tokenizer adds no BOS token")
    elif bos not in ids[supervision.real]:
        yield RULE.warning(
            f"The prompts lack the BOS token {describe_token(setup, bos)}, which the tokenizer normally puts before "
            f"every text, so the model may generate noise. "
            f"One starts with {quote(setup, ids[0][supervision.real[0]][:12])}",
            fix="Start the chat template with {{ bos_token }}, or prepend tokenizer.bos_token to plain-text prompts",
            rows=supervision.batch.rows,
            evidence={"bos_id": bos},
        )
    if supervision.batch.number > 1:
        yield DONE
