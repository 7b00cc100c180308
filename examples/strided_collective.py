"""gloo sums the wrong elements of a strided tensor, and says nothing.

accelerate launch --config_file configs/accelerate/cpu-2-ranks.yaml examples/strided_collective.py
"""

import tempfile

import torch
import torch.distributed as dist
from torch import nn
from transformers import PrinterCallback, Trainer, TrainingArguments

from trainguard import TrainGuardCallback, TrainGuardError


class Counting(nn.Module):
    """Keeps (count, weight) for each of two classes, and sums the counts over the ranks."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(2, 1)
        self.summed: list[list[float]] = []

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        table = torch.tensor([[1.0, 0.5], [3.0, 0.5]])
        dist.all_reduce(table[:, 0])  # The fault: a column has gaps.
        self.summed = table.tolist()
        return {"loss": self.layer(x).square().mean()}


def build(folder: str) -> Trainer:
    arguments = TrainingArguments(
        folder, max_steps=1, use_cpu=True, report_to="none", save_strategy="no", disable_tqdm=True
    )
    trainer = Trainer(Counting(), arguments, train_dataset=[{"x": torch.ones(2)}] * 16)
    trainer.remove_callback(PrinterCallback)
    return trainer


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        plain = build(folder)
        if (ranks := plain.args.world_size) < 2:
            raise SystemExit(f"This example needs two ranks:\n{__doc__.splitlines()[-1]}")
        say = plain.accelerator.print
        plain.train()
        say(f"Without the guard: {plain.model.summed}, where {[[1.0 * ranks, 0.5], [3.0 * ranks, 0.5]]} is right.")
        say("With the guard:", flush=True)
        guarded = build(folder)
        guarded.add_callback(TrainGuardCallback())
        try:
            guarded.train()
        except TrainGuardError:
            say("The run stopped before gloo got the tensor.")
        dist.barrier()


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
