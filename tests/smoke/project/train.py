"""Clears its output folder, prepares data with several libraries, and trains. With `bad`, one id is too large."""

import os
import platform
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import common
import datasets
import torch
from safetensors.torch import load_file, save_file

if __name__ == "__main__":
    shutil.rmtree("out")
    Path("out").mkdir()
    Path("out/system.txt").write_text(platform.platform())
    save_file({"a": torch.ones(2)}, "out/a.safetensors")
    torch.save(load_file(Path("out/a.safetensors").absolute()), Path("out/a.pt").resolve())
    with closing(sqlite3.connect("out/runs.db")) as database:
        database.execute("create table runs (name)")
    subprocess.run([sys.executable, "-c", "open('out/child.txt', 'w').close()"], check=True)
    assert sorted(os.listdir("out")) == ["a.pt", "a.safetensors", "child.txt", "runs.db", "system.txt"]  # noqa: PTH208
    datasets.Dataset.from_list(common.rows(bad="bad" in sys.argv)).to_parquet("données/rows.parquet")
    data = datasets.load_dataset("parquet", data_files="données/rows.parquet", cache_dir="cache", split="train")
    trainer = common.trainer(data, dataloader_num_workers=int("workers" in sys.argv))
    trainer.train()
    trainer.save_model()
