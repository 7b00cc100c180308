"""Tiny real reinforcement and preference runs."""

import tempfile
from functools import cache

import pytest

from tests import kit
from tests.recipes.parts import trl_trainer

trl = pytest.importorskip("trl")

TRL_0 = trl.__version__.startswith("0.")
needs_trl_1 = pytest.mark.skipif(TRL_0, reason="needs TRL 1")
TEMPLATE = (
    "{% for m in messages %}{{ 'w5' if m.role == 'user' else 'w6' }} {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}w6 {% endif %}"
)


def policy(**overrides):
    return kit.model(**{"attention_dropout": 0.0, "num_hidden_layers": 1} | overrides)


@cache
def saved_policy():
    policy().save_pretrained(folder := tempfile.mkdtemp())
    return folder


def turn(role, text, **more):
    return [{"role": role, "content": text, **more}]


def prompts(chat=False):
    texts = kit.texts(48, longest=8)
    return [{"prompt": turn("user", text) if chat else text, "answer": at % 4} for at, text in enumerate(texts)]


def varied(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def zero(completions, **_):
    return [0.0] * len(completions)


def grpo(folder, rewards=(varied,), data=None, net=None, tokenizer=None, method="GRPO", parts=None, **args):
    args = {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 4, "max_steps": 6} | args
    return trl_trainer(
        folder,
        getattr(trl, f"{method}Trainer"),
        getattr(trl, f"{method}Config"),
        data or prompts(),
        net or policy(),
        tokenizer or kit.tokenizer(chat_template=TEMPLATE, padding_side="left"),
        {"gradient_checkpointing": False, "logging_steps": 100, "beta": 0.0} | args,
        reward_funcs=list(rewards),
        **parts or {},
    )


def pairs(count=32):
    texts = zip(*(kit.texts(count, seed=seed) for seed in range(3)), strict=True)
    return [{"prompt": prompt, "chosen": f" {a} </s>", "rejected": f" {b} </s>"} for prompt, a, b in texts]


def thumbs(label=lambda at: bool(at % 2)):
    return [
        {"prompt": row["prompt"], "completion": row["chosen"], "label": label(at)} for at, row in enumerate(pairs())
    ]


def dpo(folder, data=None, net=None, method="DPO", parts=None, **args):
    parts = {"ref_model": policy()} if parts is None else parts
    args = {"gradient_checkpointing": False, "logging_steps": 100, "max_length": 64} | args
    kinds = getattr(trl, f"{method}Trainer"), getattr(trl, f"{method}Config")
    return trl_trainer(folder, *kinds, data or pairs(), net or policy(), args=args, **parts)


def warning(report, rule):
    """The report's one warning or error."""
    assert kit.loud(report) == [rule], report.findings
    return next(finding for finding in report.findings if finding.severity != "note")


def chats(answer, before=(), **columns):
    return [{"messages": [*before, *turn("user", text), *answer], **columns} for text in kit.texts()]


def sft(folder, data, template=TEMPLATE, **args):
    tokenizer, args = kit.tokenizer(chat_template=template), {"max_steps": 1, "gradient_checkpointing": False} | args
    return trl_trainer(folder, trl.SFTTrainer, trl.SFTConfig, data, policy(), tokenizer, args)
