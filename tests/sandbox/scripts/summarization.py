"""Summarisation with an encoder-decoder model. Unpacks its data, and records a baseline before it trains."""

import json
import shutil
import zipfile
from pathlib import Path

from datasets import load_dataset, load_from_disk
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

checkpoint = "models/seq2seq"
tokenizer = AutoTokenizer.from_pretrained(checkpoint)
model = AutoModelForSeq2SeqLM.from_pretrained(checkpoint)

shutil.rmtree("data/articles", ignore_errors=True)
with zipfile.ZipFile("data/articles.zip") as archive:
    archive.extractall("data/articles")
articles = load_dataset("csv", data_files="data/articles/articles.csv", split="train", cache_dir="./cache")


def preprocess(batch):
    inputs = tokenizer(batch["article"], max_length=32, truncation=True)
    inputs["labels"] = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(text_target=batch["summary"]).input_ids]
    return inputs


if not Path("data/encoded").exists():
    splits = articles.train_test_split(test_size=0.25, seed=0)
    splits.map(preprocess, batched=True, remove_columns=articles.column_names).save_to_disk("data/encoded")
encoded = load_from_disk("data/encoded")

args = Seq2SeqTrainingArguments(
    output_dir="out/summaries",
    eval_strategy="epoch",
    num_train_epochs=1,
    save_total_limit=1,
    predict_with_generate=True,
    generation_max_length=16,
    report_to="tensorboard",
)
collator = DataCollatorForSeq2Seq(tokenizer, model=model)
trainer = Seq2SeqTrainer(model, args, collator, encoded["train"], encoded["test"], processing_class=tokenizer)

baseline = trainer.evaluate()
trainer.save_metrics("baseline", baseline)
example = model.generate(**tokenizer(articles[0]["article"], return_tensors="pt").to(model.device), max_new_tokens=8)
Path(args.output_dir, "example.json").write_text(json.dumps(tokenizer.batch_decode(example)))

trainer.train()
trainer.save_model()
