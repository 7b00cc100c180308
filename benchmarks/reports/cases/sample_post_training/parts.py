"""A tiny policy with several ways of answering, and the trainers and measures for the cases of this sample."""

import functools

import torch
import transformers as hf
from datasets import Dataset
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

from benchmarks.reports.cases.sample_2.parts import (
    ANIMALS,
    EOS,
    IDS,
    PLACES,
    SIZE,
    TRAITS,
    arguments,
    logged,
    pretrain,
    rows,
    tokenizer,
    without_padding,
)

EVERY_PLACE = f"it is {' and '.join(PLACES)} ."


def prompt(row):
    return f"question : {row['item']} ? answer :"


def home(row):
    return PLACES[row["label"]]


def lives_in(row, place):
    return row["answer"].replace(home(row), place)


@functools.cache
def _checkpoint():
    """Gives a home, a diet, every place at once or an empty reply. Text that opens without BOS runs on as noise."""
    tok = tokenizer()

    def document(rng):
        row = rng.choice(rows()[0])
        if rng.random() < 0.15:
            return f"{prompt(row)} {' '.join(rng.choices(TRAITS + ANIMALS, k=10))}"
        habitat = lives_in(row, home(row) if rng.random() < 0.7 else rng.choice(PLACES))
        replies = {habitat: 35, row["diet"]: 40, EVERY_PLACE: 12, "briefly .": 13, f"briefly {habitat}": 3}
        return f"<s> {prompt(row)} {rng.choices(list(replies), replies.values())[0]} </s>"

    def batch(rng):
        inputs = tok([document(rng) for _ in range(16)], add_special_tokens=False, padding=True, return_tensors="pt")
        return {**inputs, "labels": without_padding(inputs["input_ids"])}

    hf.set_seed(0)
    model = hf.AutoModelForCausalLM.from_config(hf.LlamaConfig(**IDS, **SIZE, initializer_range=0.1))
    return pretrain("policy", model, batch, 250, 8e-3)


def policy():
    """Seeds after pretraining, so a run is the same whether or not the model was cached."""
    path = _checkpoint()
    hf.set_seed(0)
    return hf.AutoModelForCausalLM.from_pretrained(path)


def grpo_trainer(folder, rewards, tok=None, ask=prompt, **options):
    usual = {
        "max_steps": 40,
        "per_device_train_batch_size": 32,
        "num_generations": 8,
        "max_completion_length": 12,
        "learning_rate": 1e-3,
        "logging_steps": 2,
        "eval_strategy": "no",
        "gradient_checkpointing": False,
    }
    return GRPOTrainer(
        model=policy(),
        reward_funcs=rewards,
        args=arguments(folder, GRPOConfig, **usual | options),
        train_dataset=Dataset.from_list([{"prompt": ask(row), "place": home(row)} for row in rows()[0]]),
        processing_class=tok or tokenizer(),
    )


def dpo_trainer(folder, pair, **options):
    """`pair(row)` gives the prompt, the chosen reply and the rejected reply."""

    def columns(row):
        question, chosen, rejected = pair(row)
        return {"prompt": question, "chosen": f" {chosen} </s>", "rejected": f" {rejected} </s>"}

    train, held_out = (Dataset.from_list([columns(row) for row in split]) for split in rows())
    usual = {"learning_rate": 2e-4, "logging_steps": 2, "gradient_checkpointing": False}
    return DPOTrainer(
        model=policy(),
        ref_model=policy(),
        args=arguments(folder, DPOConfig, **usual | options),
        train_dataset=train,
        eval_dataset=held_out,
        processing_class=tokenizer(),
    )


def train_and_ship(trainer, folder):
    trainer.train()
    trainer.save_model(folder / "final")


def closing(trainer, key):
    """The mean of the last few logged values."""
    values = logged(trainer, key)[-3:]
    return sum(values) / len(values)


@torch.no_grad()
def replies(model):
    """Four sampled replies to each held-out question, as (row, text, whether it ended)."""
    tok, asked = tokenizer(), rows()[1] * 4
    inputs = tok([prompt(row) for row in asked], return_tensors="pt")
    hf.set_seed(0)
    output = model.eval().generate(**inputs, max_new_tokens=12, do_sample=True, top_k=0, use_cache=True)
    new = output[:, inputs["input_ids"].shape[1] :].tolist()
    return [(row, tok.decode(ids, skip_special_tokens=True), EOS in ids) for row, ids in zip(asked, new, strict=True)]


def quality(model):
    """The shares of sampled replies that are exactly the right sentence, and that end."""
    found = replies(model)
    return {
        "right": sum(text == row["answer"] for row, text, _ in found) / len(found),
        "ended": sum(ended for *_, ended in found) / len(found),
    }
