"""A tour on the shipped tiny model and text: preflight, a guarded run, one fault repaired and one stopped."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import torch
from transformers import PrinterCallback

from trainguard import TrainGuardCallback, TrainGuardError, cli
from trainguard.checks.config.readers.read import read_config
from trainguard.preflight.dialects import LANGUAGE_MODELING

CONFIG = "configs/tiny-causal.yaml"
PAD = 0
BAD_ROW = 17


def padded(rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    input_ids = torch.tensor([row["input_ids"] + [PAD] * 4 for row in rows])
    return {"input_ids": input_ids, "attention_mask": (input_ids != PAD).long()}


def correct_collator(rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    batch = padded(rows)
    labels = batch["input_ids"].clone()
    labels[labels == PAD] = -100
    return {**batch, "labels": labels}


def aliasing_collator(rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    batch = padded(rows)
    labels = batch["input_ids"]  # The fault: no clone, so the next line writes into the inputs too.
    labels[labels == PAD] = -100
    return {**batch, "labels": labels}


def plant_bad_id(row: dict[str, Any], index: int) -> dict[str, Any]:
    return {"input_ids": [*row["input_ids"][:-1], 4242]} if index == BAD_ROW else {"input_ids": row["input_ids"]}


def build(folder: str, collator: Callable[..., Any], *, guarded: bool) -> Any:
    config = read_config(Path(CONFIG), [f"output_dir={folder}", "disable_tqdm=true"])
    trainer = LANGUAGE_MODELING.build(config, collator=collator).trainer
    trainer.remove_callback(PrinterCallback)
    if guarded:
        trainer.add_callback(TrainGuardCallback())
    return trainer


def say(text: str) -> None:
    print(text, flush=True)


def tour(folder: str) -> None:
    say(f"\n1. Before the job is queued: trainguard check {CONFIG}\n")
    if cli.run(["check", CONFIG]) != 0:
        raise SystemExit("the preflight did not pass")

    say("\n2. A healthy run, with callbacks=[TrainGuardCallback()]\n")
    healthy = build(folder, correct_collator, guarded=True)
    healthy.train()
    losses = [entry["loss"] for entry in healthy.state.log_history if "loss" in entry]
    say(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}.")

    say("\n3. A collator that masks its labels without cloning the inputs\n")
    try:
        build(folder, aliasing_collator, guarded=False).train()
    except IndexError as error:
        say(f"Without the guard: IndexError: {error}\nWith the guard:")
    repaired = build(folder, aliasing_collator, guarded=True)
    repaired.train()
    if not all(map(torch.equal, repaired.model.parameters(), healthy.model.parameters())):
        raise SystemExit("the repaired run differs from the healthy one")
    say("It trained to the same weights as the healthy run, bit for bit.")

    say(f"\n4. A token id beyond the embedding, planted in row {BAD_ROW}\n")
    broken = build(folder, correct_collator, guarded=True)
    broken.train_dataset = broken.train_dataset.map(plant_bad_id, with_indices=True, keep_in_memory=True)
    try:
        broken.train()
    except TrainGuardError as error:
        say(f"TrainGuardError: {error}\nThe run stopped before the id reached the model.")
    else:
        raise SystemExit("the bad token id was not caught")


def main() -> None:
    os.chdir(Path(__file__).resolve().parent.parent)
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        tour(folder)


if __name__ == "__main__":
    main()
