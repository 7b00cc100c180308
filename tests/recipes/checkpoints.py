"""Correct training recipes on real checkpoints and real text."""

from pathlib import Path

import datasets
import peft
import torch
import transformers as hf
import trl

from tests import kit
from tests.recipes import parts

RECIPES = {}
ARGS = {"max_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 2e-5}
FACTS = [
    ("What is the capital of France?", "The capital of France is Paris."),
    ("How many days are in a week?", "There are seven days in a week."),
    ("What do bees make?", "Bees make honey."),
    ("Where does the sun rise?", "The sun rises in the east every morning."),
]


def recipe(build):
    RECIPES[build.__name__] = build
    return build


def load(name, auto, **kwargs):
    torch.manual_seed(0)
    return auto.from_pretrained(name, dtype=torch.float32, **kwargs), hf.AutoTokenizer.from_pretrained(name)


def sentences():
    text = " ".join((Path(__file__).parents[2] / "examples/assets/lighthouse.txt").read_text().split())
    return [f"{sentence}." for sentence in text.split(". ") if 8 <= len(sentence.split()) <= 24][:4]


def trainer(folder, net, tokenizer, rows, collator=None):
    data = datasets.Dataset.from_list([dict(row) for row in rows])
    return kit.trainer(folder, net, data, collator, args=ARGS, processing_class=tokenizer)


@recipe
def distilgpt2_causal(folder):
    net, tokenizer = load("distilbert/distilgpt2", hf.AutoModelForCausalLM)
    tokenizer.pad_token = tokenizer.eos_token
    rows = [tokenizer(text + tokenizer.eos_token) for text in sentences()]
    rows = [{**row, "labels": row["input_ids"]} for row in rows]
    return trainer(folder, net, tokenizer, rows, hf.DataCollatorForSeq2Seq(tokenizer))


@recipe
def smollm2_chat_with_lora(folder):
    net, tokenizer = load("HuggingFaceTB/SmolLM2-135M-Instruct", hf.AutoModelForCausalLM)
    data = [
        {"prompt": [{"role": "user", "content": question}], "completion": [{"role": "assistant", "content": answer}]}
        for question, answer in FACTS
    ]
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["q_proj", "v_proj"])
    return parts.trl_trainer(folder, trl.SFTTrainer, trl.SFTConfig, data, net, tokenizer, ARGS, peft_config=adapter)


@recipe
def roberta_masked(folder):
    net, tokenizer = load("FacebookAI/roberta-base", hf.AutoModelForMaskedLM)
    return trainer(folder, net, tokenizer, map(tokenizer, sentences()), hf.DataCollatorForLanguageModeling(tokenizer))


@recipe
def roberta_classification(folder):
    net, tokenizer = load("FacebookAI/roberta-base", hf.AutoModelForSequenceClassification)
    rows = [{**tokenizer(text), "label": label} for pair in FACTS for label, text in enumerate(pair)]
    return trainer(folder, net, tokenizer, rows)


@recipe
def t5_seq2seq(folder):
    net, tokenizer = load("google-t5/t5-small", hf.AutoModelForSeq2SeqLM)
    rows = [tokenizer(f"question: {question}", text_target=answer) for question, answer in FACTS]
    return trainer(folder, net, tokenizer, rows, hf.DataCollatorForSeq2Seq(tokenizer, net))
