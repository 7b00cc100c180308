"""What the recipes share."""

import random
import re
from collections import defaultdict
from typing import Any

from sweeps.cases.run import MakeRow, Row, Run

# Where a recipe saves the checkpoint after changing its input size, so that `verify` can load it as the base.
RESIZED = "base"
SETTINGS = {"num_train_epochs": 1, "eval_strategy": "steps", "eval_steps": 0.5, "warmup_steps": 3, "logging_steps": 5}


def splits(run: Run, make: MakeRow, train: int, held_out: int) -> tuple[list[Row], list[Row]]:
    rows = run.rows(make, train + held_out)
    if run.shuffled:
        rows = shuffle_targets(rows, random.Random(run.seed))
    return rows[:train], rows[train:]


def shuffle_targets(rows: list[Row], rng: random.Random) -> list[Row]:
    """A list of tags goes to a row with as many words."""

    def size(row: Row) -> int:
        return len(row["target"]) if isinstance(row["target"], list) else 0

    targets = defaultdict(list)
    for row in rng.sample(rows, len(rows)):
        targets[size(row)].append(row["target"])
    return [row | {"target": targets[size(row)].pop()} for row in rows]


def freeze_below(backbone: Any, layer: int) -> None:
    """Freezes the embeddings, and the layers before this one."""
    for name, parameter in backbone.named_parameters():
        index = re.search(r"\.(\d+)\.", name)
        if "embeddings" in name or (index and int(index[1]) < layer):
            parameter.requires_grad_(False)


def accuracy(evaluated: Any) -> dict[str, float]:
    return {"accuracy": float((evaluated.predictions.argmax(-1) == evaluated.label_ids).mean())}
