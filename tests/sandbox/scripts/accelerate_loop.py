"""Masked language modelling in an accelerate loop, with TensorBoard and a data set that is saved to disk."""

import argparse
import glob
import json
import multiprocessing
import os
import shutil

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from datasets import load_dataset, load_from_disk
from torch.utils.data import DataLoader
from transformers import AutoModelForMaskedLM, AutoTokenizer, DataCollatorForLanguageModeling, get_scheduler

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="models/masked")
parser.add_argument("--output_dir", default="out/mlm")
parser.add_argument("--epochs", type=int, default=2)
args = parser.parse_args()

accelerator = Accelerator(log_with="tensorboard", project_dir=args.output_dir)
set_seed(1)
if accelerator.is_main_process:
    os.makedirs(args.output_dir, exist_ok=True)
    for old in glob.glob(os.path.join(args.output_dir, "epoch_*")):
        shutil.rmtree(old)
    with open(os.path.join(args.output_dir, ".gitignore"), "w+") as ignored:
        ignored.write("epoch_*\n")
accelerator.wait_for_everyone()

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForMaskedLM.from_pretrained(args.model)
prepared = os.path.abspath("data/tokenized")
with accelerator.main_process_first():
    raw = load_dataset("text", data_files="data/corpus.txt", split="train")
    raw.map(lambda batch: tokenizer(batch["text"]), batched=True, remove_columns="text").save_to_disk(prepared)
dataset = load_from_disk(prepared).shuffle(seed=len(os.listdir(args.output_dir)))

collator = DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.3)
workers = 2 if multiprocessing.get_start_method() == "fork" else 0  # A spawned worker would run this file again.
loader = DataLoader(dataset, batch_size=8, shuffle=True, collate_fn=collator, num_workers=workers)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
schedule = get_scheduler("linear", optimizer, num_warmup_steps=0, num_training_steps=args.epochs * len(loader))
model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
accelerator.init_trackers("mlm", vars(args))

for epoch in range(args.epochs):
    model.train()
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    accelerator.log({"loss": loss.item()}, step=epoch)
    accelerator.save_state(os.path.join(args.output_dir, f"epoch_{epoch}"))

accelerator.unwrap_model(model).save_pretrained(args.output_dir, save_function=accelerator.save)
with open(os.path.join(args.output_dir, "all_results.json"), "w") as results:
    json.dump({"loss": loss.item()}, results)
accelerator.end_training()
