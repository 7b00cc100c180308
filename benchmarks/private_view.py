"""The time of `check` by the number of files that a script writes: `python -m benchmarks.private_view`. Needs Linux."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
COUNTS = (10_000, 40_000)
SYSTEMS = ("namespaces", "docker", "no kernel support")
SCRIPT = """
import os, shutil, sys, torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

shutil.rmtree("out")
os.makedirs("out/shards")
for number in range(int(sys.argv[1])):
    with open(f"out/shards/{number}.txt", "w") as file:
        file.write("new")
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1))
rows = [{"input_ids": ids, "labels": ids.clone()} for ids in torch.randint(2, 64, (16, 12))]
Trainer(model, TrainingArguments("out", use_cpu=True), train_dataset=rows).train()
"""


def seconds(system: str, count: int, repeats: int = 2) -> float:
    """The script deletes so many files of an earlier run, and writes as many."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)
        Path(folder, "out/shards").mkdir(parents=True)
        for number in range(count):
            Path(folder, f"out/shards/{number}.txt").write_text("old")
        command = [sys.executable, "-m", "tests.sandbox.systems", system]
        command += [sys.executable, "-m", "trainguard", "check", "train.py", str(count)]
        environment, times = {**os.environ, "PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}, []
        for _ in range(repeats):
            started = time.perf_counter()
            subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
            times.append(time.perf_counter() - started)
        return min(times)


def main() -> None:
    few, many = COUNTS
    for system in SYSTEMS:
        base = seconds(system, 0)
        added = [seconds(system, count) - base for count in COUNTS]
        print(
            f"{system}: {base:.1f} s without files; {few:,} add {added[0]:.1f} s, and {many:,} add {added[1]:.1f} s: "
            f"{added[1] / added[0]:.1f}x for {many // few}x the files, {added[1] / many * 1e3:.2f} ms a file"
        )


if __name__ == "__main__":
    main()
