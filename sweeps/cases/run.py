"""One training run of a sweep: its random rows, its arguments and its guard."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from transformers import TrainingArguments

from trainguard import LoopGuard, TrainGuardCallback

Row = dict[str, Any]
MakeRow = Callable[[random.Random], Row]

OUTPUT = "out"
ARGUMENTS = {
    "output_dir": OUTPUT,
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "report_to": "none",
    "disable_tqdm": True,
    "save_strategy": "no",
    "logging_steps": 10,
    "per_device_eval_batch_size": 64,
}


@dataclass
class Run:
    """A case trains in an empty working directory, and leaves its model in `OUTPUT`."""

    seed: int
    guarded: bool
    shuffled: bool = False
    _drawn: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.random = random.Random(self.seed)

    def rows(self, make: MakeRow, count: int) -> list[Row]:
        """New rows: no `text` is drawn twice in a run, so the splits share none."""
        rows: list[Row] = []
        for _ in range(100 * count):
            row = make(self.random)
            if "text" not in row or row["text"] not in self._drawn:
                self._drawn.add(row.get("text", ""))
                rows.append(row)
            if len(rows) == count:
                return rows
        raise ValueError(f"Cannot draw {count} different rows")

    def arguments(self, kind: Any = TrainingArguments, **settings: Any) -> Any:
        return kind(**{**ARGUMENTS, "seed": self.seed, **settings})

    def train(self, trainer: Any, resume: bool = False) -> None:
        if self.guarded:
            trainer.add_callback(TrainGuardCallback(on_error="warn"))
        trainer.train(resume_from_checkpoint=resume)
        trainer.save_model()

    def watcher(self, accelerator: Any, model: Any, optimizer: Any, tokenizer: Any) -> Callable[[Any], Iterable[Any]]:
        """What a hand-written loop passes its loaders through."""
        return LoopGuard(accelerator, model, optimizer, tokenizer, on_error="warn").watch if self.guarded else iter
