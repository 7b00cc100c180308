"""DPO on votes from a SQLite database, in which the run also registers itself. The shell clears the output folder."""

import os
import sqlite3
import time

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

MODEL, OUTPUT = "models/causal", "out/dpo"


def read_pairs():
    database = sqlite3.connect("data/votes.db")
    database.row_factory = sqlite3.Row
    database.execute("PRAGMA journal_mode=WAL")
    with database:
        database.execute("CREATE TABLE IF NOT EXISTS runs (started REAL, output TEXT)")
        database.execute("INSERT INTO runs VALUES (?, ?)", (time.time(), OUTPUT))
    pairs = [dict(row) for row in database.execute("SELECT prompt, chosen, rejected FROM votes")]
    database.close()
    return Dataset.from_list(pairs)


def main():
    os.system(f"rm -rf {OUTPUT} && mkdir -p {OUTPUT}")
    pairs = read_pairs()
    pairs.to_json(f"{OUTPUT}/pairs.jsonl")

    config = DPOConfig(OUTPUT, beta=0.1, max_steps=4, max_length=32, learning_rate=5e-5, bf16=False, report_to="none")
    trainer = DPOTrainer(
        AutoModelForCausalLM.from_pretrained(MODEL),
        args=config,
        train_dataset=pairs,
        processing_class=AutoTokenizer.from_pretrained(MODEL),
        peft_config=LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train()
    trainer.save_model(OUTPUT)


if __name__ == "__main__":
    main()
