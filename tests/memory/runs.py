"""Small real runs whose tensors take enough memory to be measured."""

import random

import datasets
import pytest
import torch
import transformers as hf

import trainguard
from tests import kit
from tests.recipes.parts import trl_trainer

VOCABULARY = 2000
SIZES = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 3, "vocab_size": VOCABULARY}


def model(kind="llama", auto=hf.AutoModelForCausalLM, **overrides):
    positions = {"n_positions": 256} if kind == "gpt2" else {"max_position_embeddings": 256, "attention_dropout": 0.0}
    sizes = {"n_embd": 128, "vocab_size": VOCABULARY} if kind == "gpt2" else SIZES
    return kit.model(kind, auto, **sizes | positions | overrides)


def rows(count=8, length=128):
    """Each batch of four has the longest length, and padding."""
    rng = random.Random(0)
    return [{"input_ids": [*rng.choices(range(5, 64), k=length - 1 - at % 2), kit.EOS]} for at in range(count)]


def trainer(folder, net=None, data=None, parts=None, **args):
    args = {"max_steps": 2, "per_device_train_batch_size": 4} | args
    built = kit.trainer(folder, net or model(), data or rows(), args=args, **parts or {})
    built._get_train_sampler = torch.utils.data.SequentialSampler
    return built


def lora(net=None):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(net or model(), peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1))


def of_trl(folder, method, **args):
    trl = pytest.importorskip("trl")
    words = lambda count: " ".join(["w9"] * count)  # noqa: E731
    data = [{"prompt": words(60), "chosen": f" {words(60)} </s>", "rejected": f" {words(59)} </s>"} for _ in range(8)]
    data, parts = (data, {"ref_model": model()}) if method == "DPO" else (rows(), {})
    args = {"max_steps": 2, "gradient_checkpointing": False} | args
    kinds = getattr(trl, f"{method}Trainer"), getattr(trl, f"{method}Config")
    return trl_trainer(folder, *kinds, data, model(), args=args, **parts)


def evaluating(folder):
    parts = {"eval_dataset": datasets.Dataset.from_list(rows(32)), "compute_metrics": lambda outputs: {}}
    return trainer(folder, parts=parts, eval_strategy="steps", eval_steps=2, per_device_eval_batch_size=8)


def with_unused_tower(folder, **args):
    net = model()
    net.tower = torch.nn.Linear(1024, 1024)
    return trainer(folder, net, rows(length=16), **args)


def plan_of(built, **options):
    return trainguard.check(built, **options)._data.plan


CPU_RUNS = {
    "full": trainer,
    "short rows and tied weights": lambda folder: trainer(folder, model(tie_word_embeddings=True), rows(length=8)),
    "lora": lambda folder: trainer(folder, lora()),
    "checkpointed": lambda folder: trainer(folder, gradient_checkpointing=True),
    "accumulated": lambda folder: trainer(folder, gradient_accumulation_steps=2),
    "autocast": lambda folder: trainer(folder, bf16=True),
    "adafactor": lambda folder: trainer(folder, data=rows(length=16), optim="adafactor"),
    "gpt2 with dropout": lambda folder: trainer(folder, model("gpt2")),
    "experts": lambda folder: trainer(folder, model("mixtral", num_key_value_heads=2, num_local_experts=4)),
    "an unused tower": with_unused_tower,
    "an unused tower, accumulated": lambda folder: with_unused_tower(folder, gradient_accumulation_steps=2),
    "evaluation": evaluating,
    "sft": lambda folder: of_trl(folder, "SFT"),
    "dpo": lambda folder: of_trl(folder, "DPO"),
}
