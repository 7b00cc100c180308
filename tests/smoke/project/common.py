"""A tiny language model and its data."""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments


def model():
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("model"))


def rows(*, bad=False):
    ids = AutoTokenizer.from_pretrained("model")(Path("données/text.txt").read_text("utf-8")[:1500])["input_ids"]
    found = [{"input_ids": ids[start : start + 12]} for start in range(0, 16 * 12, 12)]
    if bad:
        found[11]["input_ids"][3] = 99999
    return found


def collate(features):
    ids = torch.tensor([row["input_ids"] for row in features])
    return {"input_ids": ids, "labels": ids.clone()}


def trainer(data, output="out", **overrides):
    settings = {"max_steps": 4, "per_device_train_batch_size": 4, "report_to": "none", "disable_tqdm": True}
    settings |= {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "save_total_limit": 1}
    settings |= {"use_cpu": True, "dataloader_pin_memory": False}
    arguments = TrainingArguments(output, **settings | overrides)
    evaluated = [{"input_ids": row["input_ids"][::-1]} for row in rows()[:4]]
    return Trainer(model(), arguments, collate, data, evaluated, compute_metrics=lambda _: {"score": 1.0})
