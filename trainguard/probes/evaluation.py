"""Builds the opening evaluation batches and runs one, in dry runs."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from trainguard.batches.collate import CollatedBatch
from trainguard.batches.fetcher import GuardedFetcher
from trainguard.compat.torch_.loader import new_fetcher, pose_as_worker
from trainguard.compat.transformers_ import evaluating
from trainguard.facts.batch import BuildFailure
from trainguard.facts.forward import IndexOutOfRange
from trainguard.facts.setup import Setup
from trainguard.inspection.batch import batch_facts, copy_to
from trainguard.isolation.dry_run import DryRun, Unavailable, UserCodeError, user_code
from trainguard.probes.model_dry_run import ModelDryRun, Subject
from trainguard.probes.traced_pass import trace_in_dry_run
from trainguard.tracing.bounds import IndexBounds

ROWS = 64
"""Faults of preparation show in the first rows, and decoding this many images or sounds takes about a second."""


@dataclass
class OpeningBatches:
    failure: BuildFailure | None = None
    labelled: bool | None = None
    """Whether any of them yields a loss. None if that is not known."""
    to_run: list[tuple[dict[str, Any], tuple[int, ...]]] = field(default_factory=list)
    """The first, and the first that looks out of range, each with its rows."""


def opening_batches(trainer: Any, dataset: Any, setup: Setup) -> OpeningBatches:
    if evaluating.has_own_loader(trainer):
        raise Unavailable("the trainer builds its own evaluation loader")
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
        raise Unavailable("reading the evaluation stream might use it up")
    try:
        return DryRun().run(partial(_build, trainer, dataset, setup))
    except UserCodeError as error:
        return OpeningBatches(BuildFailure("data set", str(error), error.location))


def _build(trainer: Any, dataset: Any, setup: Setup) -> OpeningBatches:
    with user_code():
        dataset, collate = evaluating.loader_parts(trainer, dataset)
        size, total = trainer.args.eval_batch_size, len(dataset)
    if trainer.args.dataloader_num_workers:
        pose_as_worker(dataset, trainer.args.dataloader_num_workers)
    if trainer.args.dataloader_drop_last:
        total -= total % size
    fetcher, opening, bounds = (
        GuardedFetcher(new_fetcher(dataset, collate), lambda built: built),
        OpeningBatches(),
        IndexBounds(setup),
    )
    for start in range(0, min(total, ROWS), size):
        collated: CollatedBatch = fetcher.fetch(list(range(start, min(start + size, total))))
        if collated.error is not None:
            if not isinstance(failure := collated.facts[-1], BuildFailure):
                raise Unavailable(failure.reason)
            return OpeningBatches(failure)
        if not isinstance(collated.inputs, Mapping) or collated.batch is None or not collated.batch.columns:
            raise Unavailable("the evaluation batch is no mapping of tensors")
        if evaluating.has_stock_step(trainer):
            opening.labelled = bool(opening.labelled) or evaluating.yields_loss(trainer, collated.inputs)
        if start == 0 or (len(opening.to_run) == 1 and bounds.candidates(collated.batch)):
            plain = (torch.Tensor, int, float, str, type(None))
            if not all(isinstance(value, plain) or _is_plain_list(value) for value in collated.inputs.values()):
                continue  # It might not pickle.
            opening.to_run.append((dict(collated.inputs), collated.batch.rows))
    return opening


def _is_plain_list(value: Any) -> bool:
    return type(value) is list and all(
        isinstance(item, torch.Tensor | int | float | str) or _is_plain_list(item) for item in value
    )


@dataclass(frozen=True)
class EvalOutcome:
    index: IndexOutOfRange | None = None
    error: UserCodeError | None = None
    rows: tuple[int, ...] = ()


def run_batches(dry_run: ModelDryRun, setup: Setup, opening: OpeningBatches, control: Any | None) -> EvalOutcome:
    """`control` is a training batch. An exception counts only if that batch runs in the same kind of dry run."""
    stock, bounds = evaluating.has_stock_step(dry_run.trainer), IndexBounds(setup)

    def step(subject: Subject, inputs: Any) -> Any:
        subject.model.eval()
        if not stock:
            return subject.loss(inputs)
        with user_code():
            return evaluating.step(subject.trainer, subject.model, inputs)

    if not opening.to_run:
        raise Unavailable("the evaluation batch holds objects that cannot leave a dry run")
    for inputs, rows in opening.to_run:
        batch = batch_facts(inputs, rows)
        if not (candidates := bounds.candidates(batch)) and not stock:
            continue
        traced = trace_in_dry_run(dry_run, setup, bounds, inputs, batch, candidates, step=step)
        if traced.unavailable:
            raise Unavailable(traced.unavailable)
        for fact in (*traced.facts, *traced.of_exception):
            if isinstance(fact, IndexOutOfRange) and fact.proven:
                return EvalOutcome(index=fact)
        if stock and (error := traced.exception) is not None:
            if evaluating.NoOutputsError.TEXT not in str(error):
                _run_control(dry_run, control)
            return EvalOutcome(error=error, rows=rows)
    return EvalOutcome()


def _run_control(dry_run: ModelDryRun, control: Any | None) -> None:
    def experiment(subject: Subject) -> None:
        with torch.no_grad():
            subject.loss(copy_to(control))

    if control is None:
        raise Unavailable("an exception of the evaluation batch cannot be told from one of the dry run")
    try:
        dry_run.run(experiment, "real" if dry_run.has_real_weights else "fake")
    except Unavailable as reason:
        raise Unavailable(f"the loss does not run in a dry run ({reason})") from None


def is_stored(index: IndexOutOfRange, dataset: Any) -> bool:
    """Whether the value stands in the stored rows, so that it is not of the collator's making."""
    rows = (dataset[row] for row in index.batch.rows)
    return any(isinstance(row, Mapping) and np.isin(index.value, row.get(index.key or "", ())) for row in rows)
