"""Supervised fine-tuning on conversations. The splits are written as Parquet, and a link names the latest run."""

from datetime import datetime
from pathlib import Path

from datasets import load_dataset
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

MODEL = "models/chat"

runs = Path("out/sft")
run = runs / datetime.now().strftime("%Y%m%d-%H%M%S-%f")
run.mkdir(parents=True)
latest = runs / "latest"
latest.unlink(missing_ok=True)
latest.symlink_to(run.name, target_is_directory=True)

conversations = load_dataset("json", data_files="data/chat.jsonl", split="train")
conversations = conversations.filter(lambda row: len(row["messages"]) > 1, num_proc=2)
for name, split in conversations.train_test_split(test_size=0.25, seed=0).items():
    split.to_parquet(latest / "data" / f"{name}.parquet")
dataset = load_dataset("parquet", data_dir=str(latest / "data"))

tokenizer = AutoTokenizer.from_pretrained(MODEL)
(run / "sample.txt").write_text(tokenizer.apply_chat_template(dataset["train"][0]["messages"], tokenize=False))

config = SFTConfig(
    output_dir=str(run),
    num_train_epochs=1,
    per_device_train_batch_size=4,
    max_length=32,
    dataset_num_proc=2,
    eval_strategy="epoch",
    bf16=False,
    report_to="tensorboard",
)
trainer = SFTTrainer(MODEL, config, train_dataset=dataset["train"], eval_dataset=dataset["test"])
trainer.train()
trainer.save_model()
