"""Builds the opening evaluation batches and runs one, on the side."""

from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset

from trainguard.batches.collate import CollatedBatch, Collation, Request
from trainguard.compat.models import is_out_of_memory, is_sharded
from trainguard.compat.transformers_ import evaluating
from trainguard.facts.batch import Batch, BuildFailure
from trainguard.facts.forward import IndexOutOfRange
from trainguard.facts.setup import Setup
from trainguard.inspection.batch import batch_facts
from trainguard.inspection.setup import module_paths
from trainguard.inspection.source import describe, raised_at
from trainguard.probes.sandbox import attributes_kept, has_weights
from trainguard.probes.traced_pass import Rehearsal
from trainguard.probes.user_state import IrreversibleError, user_state_kept
from trainguard.tracing.bounds import IndexBounds
from trainguard.tracing.forward import ForwardTrace

ROWS = 64
"""Faults of preparation show in the first rows, and decoding this many images or sounds takes about a second."""


class NotRehearsedError(Exception):
    """Says why."""


def opening_batches(trainer: Any, dataset: Any) -> list[CollatedBatch]:
    """They end with the first that cannot be built."""
    if evaluating.has_own_loader(trainer):
        raise NotRehearsedError("the trainer builds its own evaluation loader")
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
        raise NotRehearsedError("reading the evaluation stream might use it up")
    try:
        with attributes_kept([trainer]), user_state_kept(dataset, trainer.data_collator):
            return list(_build(trainer, dataset))
    except IrreversibleError as error:
        raise NotRehearsedError(f"the collator or the evaluation data holds {error}, and cannot be put back") from None


def _build(trainer: Any, dataset: Any) -> Iterator[CollatedBatch]:
    try:
        dataset, collate = evaluating.loader_parts(trainer, dataset)
    except ValueError as error:
        yield CollatedBatch(facts=[BuildFailure("data set", describe(error), raised_at(error))], error=error)
        return
    collation, size, total = Collation(collate, dataset), trainer.args.eval_batch_size, len(dataset)
    if trainer.args.dataloader_drop_last:
        total -= total % size
    for start in range(0, min(total, ROWS), size):
        parcel = collation(Request(dataset, list(range(start, min(start + size, total)))))
        yield parcel
        if parcel.error is not None:
            return


@dataclass(frozen=True)
class Outcome:
    overrun: IndexOutOfRange | None = None
    error: Exception | None = None
    rows: tuple[int, ...] = ()


def run_batches(
    trainer: Any, training: Rehearsal, setup: Setup, parcels: list[CollatedBatch], *, real: bool
) -> Outcome:
    """Run the first batch, and the first that looks out of range. Only with `real` may the true weights be used."""
    if is_sharded(training.model) or trainer.is_deepspeed_enabled:
        raise NotRehearsedError("a sharded model cannot be run on the side")
    limits, suspected = IndexBounds(setup), False
    for place, parcel in enumerate(parcels):
        batch = batch_facts(parcel.batch, parcel.columns, parcel.rows, parcel.offsets)
        if not isinstance(parcel.batch, Mapping) or not batch.columns:
            raise NotRehearsedError("the evaluation batch is no mapping of tensors")
        suspicious = not suspected and bool(limits.candidates(batch))
        if suspicious or (place == 0 and evaluating.has_stock_step(trainer)):
            suspected |= suspicious and place > 0
            outcome = _run(
                trainer, training, limits, parcel.batch, batch, fake=not (real and has_weights(training.model))
            )
            if outcome.overrun or outcome.error:
                return outcome
    return Outcome()


def _run(trainer: Any, training: Rehearsal, limits: IndexBounds, inputs: Any, batch: Batch, *, fake: bool) -> Outcome:
    overruns: list[IndexOutOfRange] = []
    errors: list[Exception] = []

    def emit(fact: Any) -> bool:
        if isinstance(fact, IndexOutOfRange) and fact.proven:
            overruns.append(fact)
        return isinstance(fact, IndexOutOfRange)

    def loss(model: Any, inputs: Any) -> Any:
        model.eval()
        if not evaluating.has_stock_step(trainer):
            return training.loss(model, inputs)
        trainer.log = lambda *args, **kwargs: None  # Undone with the rest of the rehearsal.
        try:
            return evaluating.step(trainer, model, inputs)
        except Exception as error:
            errors.append(error)
            raise

    inquiry = ForwardTrace(limits, module_paths(training.model), batch, limits.candidates(batch), emit)
    try:
        with user_state_kept(type(trainer).compute_loss, trainer.compute_loss_func):
            Rehearsal(training.model, loss, training.owners, training.distributed).attempt(
                inputs, inquiry, None, fake=fake
            )
    except IrreversibleError as error:
        raise NotRehearsedError(f"the loss code holds {error}, and cannot be put back") from None
    if overruns:
        return Outcome(overrun=overruns[0])
    if errors and not isinstance(errors[0], evaluating.NoOutputsError) and (fake or is_out_of_memory(errors[0])):
        raise NotRehearsedError(f"the evaluation batch does not run on the side ({describe(errors[0])})")
    return Outcome(error=next(iter(errors), None), rows=batch.rows)
