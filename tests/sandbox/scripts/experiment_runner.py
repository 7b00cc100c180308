"""Runs an experiment in a numbered folder that records its commit, changes, settings, source and console output."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import yaml
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

ROOT = Path(__file__).resolve().parent
SETTINGS = {"model": "models/causal", "data": "data/corpus.txt", "training": {"max_steps": 4, "learning_rate": 1e-3}}


class Tee:
    def __init__(self, stream, path):
        self.stream, self.file = stream, path.open("a", buffering=1)

    def write(self, text):
        self.file.write(text)
        return self.stream.write(text)

    def __getattr__(self, name):
        return getattr(self.stream, name)


def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()


def start_run():
    runs = ROOT / "out" / "experiments"
    run = runs / f"{len(list(runs.glob('[0-9]*'))):03d}"
    run.mkdir(parents=True)
    os.chdir(run)
    sys.stdout = Tee(sys.stdout, Path("console.log"))
    source = {"commit": git("rev-parse", "HEAD"), "dirty": bool(git("status", "--porcelain", "-uno"))}
    Path("changes.patch").write_text(git("diff", "HEAD"))
    Path("config.yaml").write_text(yaml.safe_dump(SETTINGS | source))
    shutil.copy2(__file__, run)
    with tarfile.open("source.tar.gz", "w:gz") as archive:
        for path in ROOT.glob("*.py"):
            archive.add(path, path.name)
    with (runs / "index.jsonl").open("a") as index:
        print(json.dumps({"run": run.name, "argv": sys.argv, **source}), file=index)
    print("Started", run, source)
    return run


if __name__ == "__main__":
    run = start_run()
    tokenizer = AutoTokenizer.from_pretrained(ROOT / SETTINGS["model"])
    lines = [f"{line} {tokenizer.eos_token}" for line in (ROOT / SETTINGS["data"]).read_text().splitlines()]
    save_file(dict(tokenizer(lines, padding=True, return_tensors="pt")), "inputs.safetensors")
    inputs = load_file(run / "inputs.safetensors")
    rows = [
        {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
        for ids, mask in zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
    ]
    model = AutoModelForCausalLM.from_pretrained(ROOT / SETTINGS["model"])
    args = TrainingArguments("checkpoints", report_to="none", **SETTINGS["training"])
    Trainer(model, args, train_dataset=rows, processing_class=tokenizer).train()
