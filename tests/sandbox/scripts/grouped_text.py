"""Causal language modelling on a text file, in blocks. Resumes from the last checkpoint of its output folder."""

import logging
import os
from dataclasses import dataclass
from itertools import chain

import transformers
from datasets import load_dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, HfArgumentParser, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


@dataclass
class Inputs:
    model_name_or_path: str
    train_file: str
    cache_dir: str | None = None
    block_size: int = 16
    preprocessing_num_workers: int | None = None
    overwrite_cache: bool = False


def main():
    inputs, args = HfArgumentParser((Inputs, TrainingArguments)).parse_args_into_dataclasses()
    os.makedirs(args.output_dir, exist_ok=True)
    log_file = logging.FileHandler(os.path.join(args.output_dir, "train.log"))
    logging.basicConfig(level=logging.INFO, handlers=[logging.StreamHandler(), log_file])
    checkpoint = get_last_checkpoint(args.output_dir)
    logging.info("Last checkpoint: %s", checkpoint)
    transformers.set_seed(args.seed)

    raw = load_dataset("text", data_files={"train": inputs.train_file}, cache_dir=inputs.cache_dir)
    tokenizer = AutoTokenizer.from_pretrained(inputs.model_name_or_path, cache_dir=inputs.cache_dir)
    model = AutoModelForCausalLM.from_pretrained(inputs.model_name_or_path, cache_dir=inputs.cache_dir)

    def tokenize(batch):
        return tokenizer([text + " " + tokenizer.eos_token for text in batch["text"]])

    def group(batch):
        ids, size = list(chain.from_iterable(batch["input_ids"])), inputs.block_size
        blocks = [ids[start : start + size] for start in range(0, len(ids) - size + 1, size)]
        return {"input_ids": blocks, "labels": blocks, "attention_mask": [[1] * size] * len(blocks)}

    shared = {"num_proc": inputs.preprocessing_num_workers, "load_from_cache_file": not inputs.overwrite_cache}
    with args.main_process_first(desc="tokenizing"):
        blocks = raw.map(tokenize, batched=True, remove_columns=["text"], **shared).map(group, batched=True, **shared)

    collator = transformers.default_data_collator
    trainer = Trainer(model, args, collator, train_dataset=blocks["train"], processing_class=tokenizer)
    result = trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model()
    trainer.save_metrics("train", result.metrics)
    trainer.save_state()


if __name__ == "__main__":
    main()
