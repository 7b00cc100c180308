"""Builds the opening evaluation batches in a dry run."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.utils.data import IterableDataset

from trainguard.batches.collate import CollatedBatch
from trainguard.batches.fetcher import GuardedFetcher
from trainguard.compat.torch_.loader import new_fetcher, pose_as_worker
from trainguard.compat.transformers_ import evaluating
from trainguard.facts.batch import BuildFailure
from trainguard.facts.setup import Setup
from trainguard.isolation.dry_run import DryRun, Unavailable, UserCodeError, user_code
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
    fetcher = GuardedFetcher(new_fetcher(dataset, collate), lambda built: built)
    opening, bounds = OpeningBatches(), IndexBounds(setup)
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
