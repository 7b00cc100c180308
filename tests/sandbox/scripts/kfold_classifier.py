"""A text classifier for each fold of a CSV file, with out-of-fold predictions."""

import logging
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
from datasets import Dataset
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments


class CFG:
    model = "models/masked"
    folds = 2
    output = Path("out/kfold").resolve()


CFG.output.mkdir(parents=True, exist_ok=True)
for stale in CFG.output.glob("fold*/"):
    shutil.rmtree(stale)
logging.basicConfig(filename=CFG.output / "train.log", filemode="w", level=logging.INFO)

frame = pd.read_csv("data/train.csv").sample(frac=1, random_state=42).reset_index(drop=True)
frame["fold"] = frame.groupby("label").cumcount() % CFG.folds
frame.to_csv("data/train_folds.csv", index=False)
frame.to_parquet(CFG.output / "train.parquet")
frame = pd.read_parquet(CFG.output / "train.parquet")
logging.info("Rows by fold: %s", frame.fold.value_counts().to_dict())

AutoTokenizer.from_pretrained(CFG.model).save_pretrained(CFG.output / "tokenizer")
tokenizer = AutoTokenizer.from_pretrained(CFG.output / "tokenizer")
np.save(CFG.output / "lengths.npy", [len(ids) for ids in tokenizer(frame.text.tolist()).input_ids])
config = AutoConfig.from_pretrained(CFG.model, num_labels=frame.label.nunique())
config.save_pretrained(CFG.output)


def encode(part):
    dataset = Dataset.from_pandas(part[["text", "label"]], preserve_index=False)
    return dataset.map(lambda row: tokenizer(row["text"], truncation=True, max_length=32), remove_columns="text")


oof = np.zeros((len(frame), config.num_labels))
for fold in range(CFG.folds):
    train, valid = encode(frame[frame.fold != fold]), encode(frame[frame.fold == fold])
    model = AutoModelForSequenceClassification.from_pretrained(CFG.model, config=config)
    args = TrainingArguments(
        str(CFG.output / f"fold{fold}"),
        num_train_epochs=1,
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
        report_to="none",
    )
    trainer = Trainer(model, args, train_dataset=train, eval_dataset=valid, processing_class=tokenizer)
    trainer.train()
    oof[frame.fold == fold] = trainer.predict(valid).predictions
np.save(CFG.output / "oof.npy", oof)
