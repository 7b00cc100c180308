"""Explains an out-of-memory error that ends a run. The exception keeps its type, for code that retries."""

from statistics import median
from typing import Any

import torch

from trainguard.checks.run.facts.memory import OutOfMemory
from trainguard.compat import models, optimizers
from trainguard.compat.transformers_ import first_step
from trainguard.core.facts.batch import Batch
from trainguard.inspection.source import describe
from trainguard.render.text import finding_text
from trainguard.runtime.guard import Guard


def explain(guard: Guard, error: BaseException, batch: Batch, split: str | None) -> None:
    reporter, trainer = guard.reporter, guard.run.trainer
    if trainer.args.auto_find_batch_size and trainer._train_batch_size > 1 and split == "train":
        return  # Trainer will retry with a smaller batch.
    known, fatal = len(reporter.report.findings), reporter.pending.fatal[:]
    reporter.emit(fact_for(guard, error, batch, split), split)
    reporter.pending.fatal = fatal
    for finding in reporter.report.findings[known:]:
        error.add_note(f"trainguard {finding_text(finding)}")


def fact_for(guard: Guard, error: BaseException, batch: Batch, split: str | None) -> OutOfMemory:
    run, trainer = guard.run, guard.run.trainer
    model, optimizer = (run.model, run.optimizer) if trainer is None else (trainer.model, trainer.optimizer)
    parameters, states = list(model.parameters()), getattr(optimizers.innermost(optimizer), "state", {}).values()
    ids, device = batch.columns.get("input_ids"), models.device_of(model)
    if trainer is None:
        size = next((column.shape[0] for column in batch.columns.values() if column.shape), 1)
        accumulation, is_fp16 = run.accelerator.gradient_accumulation_steps, run.accelerator.mixed_precision == "fp16"
        checkpointing = any(vars(module).get("gradient_checkpointing") for module in model.modules())
    else:
        args = trainer.args
        size, accumulation, is_fp16 = args.per_device_train_batch_size, args.gradient_accumulation_steps, args.fp16
        checkpointing = first_step.checkpointing(args)[0]
    return OutOfMemory(
        error=describe(error),
        rows=batch.rows,
        shape=ids.shape if ids else (),
        usual_length=int(median(guard.checker.widths)) if guard.checker.widths else None,
        weights=_size(parameters),
        gradients=_size(each.grad for each in parameters),
        optimizer=_size(each for state in states for each in state.values()),
        device=torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None,
        checkpointing=checkpointing,
        adapter=guard.reporter.setup.hyperparameters.adapter,
        batch_size=size,
        accumulation=accumulation,
        in_evaluation=split != "train",
        in_float32=device.type != "cpu" and models.is_mostly_float32(model) and not is_fp16,
        in_loop=trainer is None,
    )


def _size(tensors: Any) -> int:
    """The bytes that they take on this rank."""
    return sum(optimizers.local(each).nbytes for each in tensors if isinstance(each, torch.Tensor))
