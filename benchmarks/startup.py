"""How much later the first steps come on a real model: `python -m benchmarks.startup [MODEL]`."""

import logging
import os
import sys
import tempfile
import time
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from trainguard import TrainGuardCallback

ROUNDS = 3


def cpu_seconds() -> float:
    """With those of the dry runs, which are child processes."""
    return sum(os.times()[:4])


class Clock(TrainerCallback):
    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.ended, control.should_training_stop = time.perf_counter(), True
        self.cpu = cpu_seconds()


def first_step(name: str, *, guarded: bool) -> tuple[float, float, float]:
    """The seconds from `train()` to the beginning and to the end of the first step, and the CPU time until its end."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    ids = [torch.randint(100, 1000, (length,)).tolist() for length in range(128, 64, -8)]
    rows = [{"input_ids": row, "labels": row} for row in ids]
    clock, callbacks = Clock(), [TrainGuardCallback()] if guarded else []
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder, report_to="none", eval_strategy="steps", eval_steps=100, disable_tqdm=True
        )
        model, collator = AutoModelForCausalLM.from_pretrained(name), DataCollatorForSeq2Seq(tokenizer)
        trainer = Trainer(model, arguments, collator, rows, rows, tokenizer, callbacks=[*callbacks, clock])
        trainer.remove_callback(PrinterCallback)
        started, cpu = time.perf_counter(), cpu_seconds()
        trainer.train()
    for callback in callbacks:
        if unjudged := [entry for entry in callback.report.skipped if "dry run" in entry.reason]:
            sys.exit(f"a dry run did not run, so its time says nothing: {unjudged[0]}")
    return clock.began - started, clock.ended - started, clock.cpu - cpu


def main(name: str = "distilbert/distilgpt2") -> None:
    logging.getLogger("trainguard").setLevel(logging.ERROR)
    print(f"{name}, {torch.get_num_threads()} thread(s), with evaluation and saving scheduled")
    for _ in range(ROUNDS):
        plain, guarded = first_step(name, guarded=False), first_step(name, guarded=True)
        begins, ends, cpu = (later - sooner for later, sooner in zip(guarded, plain, strict=True))
        print(f"step of {plain[1] - plain[0]:.1f} s: begins {begins:+.2f} s, ends {ends:+.2f} s, CPU time {cpu:+.2f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
