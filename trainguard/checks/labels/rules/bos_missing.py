"""The prompts from which a base model generates lack the BOS token that its tokenizer puts before any text.

Why: a model that was pretrained with BOS at the start of every text may write noise without it, and then earns no
reward. TRL leaves BOS to the chat template, and older releases add none to plain prompts.

Example:
    tokenizer.chat_template = "{{ messages[0]['content'] }}"

Fix:
    tokenizer.chat_template = "{{ bos_token }}{{ messages[0]['content'] }}"

Quiet for: tokenizers that add no BOS, a model that was tuned on a chat template, and supervised training, in which the
model adapts.

Reports: https://github.com/huggingface/trl/issues/3520
"""

from trainguard.checks.labels.rules._tokens import describe_token, spell
from trainguard.core.facts.supervision import Supervision
from trainguard.core.rule import DONE, Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning")


def judge(supervision: Supervision, setup: Setup) -> Findings:
    tokenizer, ids = setup.tokenizer, supervision.ids
    if supervision.kind != "prompts" or ids is None or tokenizer is None or setup.own_chat:
        yield RULE.not_applicable("no base model generates from prompts")
    elif (bos := tokenizer.bos_id) is None or tokenizer.source("a")["input_ids"][:1] != [bos]:
        yield RULE.not_applicable("the tokenizer adds no BOS token")
    elif bos not in ids[supervision.real]:
        yield RULE.warning(
            "the tokenizer starts each text with the BOS token "
            f"{describe_token(setup, bos)}, but the prompts reach the policy "
            f"without it: {spell(setup, ids[0][supervision.real[0]][:12])}",
            fix="begin the chat template with {{ bos_token }}, or plain prompts with that token",
            rows=supervision.batch.rows,
            evidence={"bos_id": bos},
        )
    if supervision.batch.number > 1:
        yield DONE
