"""What the guard adds to a small GRPO step, in place and paired: `python -m benchmarks.grpo`."""

import logging
import sys
from collections.abc import Sequence
from typing import Any

import torch
from datasets import Dataset
from transformers import PrinterCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks import in_place, small_step
from trainguard import TrainGuardCallback
from trainguard.compat import trl_rollouts

_WAYS_BACK = (
    *(trl_rollouts.ROUND, trl_rollouts.GENERATION, trl_rollouts.REWARDS, trl_rollouts.LOG_PROBABILITIES),
    *("_generate_single_turn", "training_step"),
)


def has_answer(completion_ids: list[list[int]], answer: list[int], **_: Any) -> list[float]:
    return [float(ids[0] % 4 == wanted) for ids, wanted in zip(completion_ids, answer, strict=True)]


def variety(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def make_trainer(steps: int, callbacks: Sequence[Any] = ()) -> GRPOTrainer:
    """Each step samples four completions of 8 tokens for each of two prompts of 16."""
    rows = small_step.make_rows(2 * steps, 16)
    prompts = [
        {"prompt": " ".join(f"w{i}" for i in row["input_ids"]), "answer": row["input_ids"][0] % 4} for row in rows
    ]
    options = {"num_generations": 4, "max_completion_length": 8, "bf16": False, "gradient_checkpointing": False}
    trainer = GRPOTrainer(
        small_step.make_model(),
        [has_answer, variety],
        small_step.make_arguments(steps, 8, GRPOConfig, **options),
        Dataset.from_list(prompts),
        processing_class=small_step.make_tokenizer(),
        callbacks=list(callbacks),
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def main(steps: int = 400) -> None:
    total = small_step.WARM_UP_STEPS + steps
    trainers = [make_trainer(total), make_trainer(total, [TrainGuardCallback()]), make_trainer(total)]
    base, guarded, control = small_step.step_times(trainers)
    print(f"paired: the guard adds {small_step.added(base, guarded)}; a control, {small_step.added(base, control)}")
    in_place.measure(make_trainer, steps, [(GRPOTrainer, name) for name in _WAYS_BACK])


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.getLogger("trainguard").setLevel(logging.ERROR)
    main(*map(int, sys.argv[1:]))
