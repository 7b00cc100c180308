"""Run on each rank: `result_ranks.py FOLDER`. Records what the results of a few runs were counted on."""

import json
import os
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

from tests import kit
from tests.checks.results import runs
from trainguard import LoopGuard

RANK = int(os.environ["RANK"])
HELD_OUT = kit.topics(301, seed=1)
"""The ranks' last batches repeat some of these rows."""


def summary(report):
    scores = {name: known[-1].score for name, known in report._data.results.splits.items()}
    return {"loud": kit.loud(report)} | {name: [score.rows, round(score.value, 4)] for name, score in scores.items()}


def trainer(folder, task="classification", **options):
    args = {"ddp_find_unused_parameters": False, "per_device_train_batch_size": 12, "gradient_accumulation_steps": 2}
    return runs.trainer(folder, task, args=args | {"max_steps": 16}, **options)


def accuracy(seen):
    return {"accuracy": float((seen.predictions.argmax(-1) == seen.label_ids).mean())}


def loop():
    accelerator, model = Accelerator(cpu=True), runs.TASKS["classification"][0]()
    loaders = (DataLoader(rows, 12, collate_fn=runs.collate) for rows in (kit.topics(768), HELD_OUT))
    model, optimizer, train, held_out = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters(), 1e-2), *loaders
    )
    guard = LoopGuard(accelerator, model, optimizer)
    for batch in guard.watch(train):
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        for batch in guard.watch(held_out):
            model(**batch)
    guard.close()
    return summary(guard.report)


def main(folder):
    report = kit.train(trainer(folder, eval_dataset=HELD_OUT, compute_metrics=accuracy))
    seen = {"classifier": summary(report), "accuracy": runs.latest(report).metrics["accuracy"]}
    seen["shuffled"] = summary(kit.train(trainer(folder, change=runs.shuffled)))
    seen["language"] = summary(kit.train(trainer(folder, "language modeling")))
    seen["loop"] = loop()
    (folder / f"rank{RANK}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
