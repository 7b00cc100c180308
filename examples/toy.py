"""What the examples of single faults share: a small language model around one layer, and two runs of it."""

import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PrinterCallback, Trainer, TrainingArguments

from trainguard import TrainGuardCallback, TrainGuardError
from trainguard.render.text import finding_text

PAD, VOCABULARY, WIDTH = 0, 32, 16

Rows = list[dict[str, list[int]]]
Collator = Callable[[Rows], dict[str, torch.Tensor]]


class LanguageModel(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.words, self.layer, self.head = nn.Embedding(VOCABULARY, WIDTH), layer, nn.Linear(WIDTH, VOCABULARY)

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        logits = self.head(self.layer(self.words(input_ids)))
        return {"loss": nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:]), "logits": logits}


def padded(rows: Rows) -> torch.Tensor:
    return pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True, padding_value=PAD)


def collate(rows: Rows) -> dict[str, torch.Tensor]:
    input_ids = padded(rows)
    return {"input_ids": input_ids, "labels": input_ids.masked_fill(input_ids == PAD, -100)}


def trainer(folder: str, layer: Callable[[], nn.Module], collator: Collator = collate) -> Any:
    torch.manual_seed(0)
    rows = [{"input_ids": torch.randint(1, VOCABULARY, (5 + row % 7,)).tolist()} for row in range(12)]
    args = TrainingArguments(
        folder,
        max_steps=3,
        per_device_train_batch_size=4,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        disable_tqdm=True,
    )
    built = Trainer(LanguageModel(layer()), args, data_collator=collator, train_dataset=rows)
    built.remove_callback(PrinterCallback)
    return built


def compare(title: str, layer: Callable[[], nn.Module], collator: Collator = collate) -> None:
    """Train without the guard and with it, and print how each run ends."""
    print(f"\n== {title}")
    with tempfile.TemporaryDirectory() as folder:
        try:
            print(f"Without the guard: trains, loss {trainer(folder, layer, collator).train().training_loss:.4f}")
        except (RuntimeError, IndexError) as error:
            print(f"Without the guard: {type(error).__name__}: {error}")
        guarded, callback = trainer(folder, layer, collator), TrainGuardCallback()
        guarded.add_callback(callback)
        try:
            print(f"With the guard: trains, loss {guarded.train().training_loss:.4f}")
        except TrainGuardError:
            print("With the guard: stops")
        for finding in callback.report.findings:
            print(finding_text(finding))
