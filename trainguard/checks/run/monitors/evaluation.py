"""Tries the first evaluation in dry runs.

No loader, worker or callback is started. An exception counts only if a training batch passes the same dry run. With
`predict_with_generate` or a custom `prediction_step`, a batch is run only to follow a suspicious index.
"""

import pickle
from collections.abc import Mapping, Sized
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from trainguard.batches.collate import CollatedBatch
from trainguard.batches.fetcher import GuardedFetcher
from trainguard.checks.batch.facts import BuildFailure
from trainguard.checks.monitor import DONE, Monitor
from trainguard.checks.run.facts.evaluation import BestMetric, EvalFailure, UnseenLabelColumn
from trainguard.compat.models import is_sharded
from trainguard.compat.ownership import is_user_defined
from trainguard.compat.torch_.loader import new_fetcher, simulate_worker
from trainguard.compat.transformers_ import evaluating
from trainguard.core.facts.batch import Batch, is_labels_key
from trainguard.core.facts.forward import IndexOutOfRange
from trainguard.core.facts.setup import Setup
from trainguard.core.findings import Finding
from trainguard.inspection.batch import batch_facts, copy_to
from trainguard.isolation.dry_run import DryRun, Unavailable, UserCodeError, user_code, without_the_device
from trainguard.probes.model_dry_run import Subject
from trainguard.probes.steps import evaluation_step
from trainguard.probes.traced_pass import trace_in_dry_run
from trainguard.tracing.bounds import IndexBounds

MAX_ROWS = 64
"""Preprocessing faults show in the first rows, and decoding this many images or audio clips takes about a second."""


@dataclass
class FirstBatches:
    failure: BuildFailure | None = None
    labelled: bool | None = None
    """Whether any of them yields a loss. None if that is not known."""
    to_run: list[tuple[dict[str, Any], tuple[int, ...]]] = field(default_factory=list)
    """The first batch, and the first one with an index that looks out of range, each with its rows."""


class EvaluationMonitor(Monitor):
    facts = (EvalFailure, BestMetric)
    _control: Any = None

    def prepare(self) -> None:
        trainer = self.trainer
        self._due = trainer is not None and trainer.args.eval_strategy != "no" and trainer.eval_dataset is not None
        if not self._due:
            self.reporter.not_applicable("no evaluation is scheduled", EvalFailure)

    def batch(self, inputs: Any, batch: Batch) -> Any:
        self._control = copy_to(inputs) if self._due and self.live else None
        return DONE

    def before_update(self) -> Any:
        """By now a training batch has passed, so a fault that both splits share has already been reported."""
        if self._due and self.setup.generates:
            self.skip(
                "evaluation generates text and calls the reward functions, which a dry run cannot do", EvalFailure
            )
        elif self._due and evaluating.has_custom_evaluation(self.trainer):
            self.skip("the trainer has custom evaluation code", EvalFailure)
        elif self._due:
            data = self.trainer.eval_dataset
            self._stock_collator = not is_user_defined(self.trainer.data_collator)
            splits = {f"eval_{name}": rows for name, rows in data.items()} if isinstance(data, dict) else {"eval": data}
            self._judge_metric({split: self._try(split, dataset) for split, dataset in splits.items()})
        self._due, self._control = False, None
        return DONE

    preflight = before_update

    def _try(self, split: str, dataset: Any) -> bool | None:
        """Returns whether its batches yield a loss."""
        first, stock_data = FirstBatches(), evaluating.has_stock_data(self.trainer, dataset)
        try:
            first = _first_batches(self.trainer, dataset, self.setup, on_host=self.run.dry_run.on_host)
            if (failure := first.failure) is not None:
                stored = failure.fault is not None and failure.fault.kind == "none"
                self._report_batch_fault(split, failure, certain=stock_data and (self._stock_collator or stored))
            elif self.live or self.setup.custom_loss:
                self._run_batches(split, dataset, first, stock=stock_data and self.setup.library_pass)
            if first.labelled is False and self.trainer.args.metric_for_best_model is None:
                for column in [key for inputs, _ in first.to_run for key in inputs if is_labels_key(key)][:1]:
                    self.emit(UnseenLabelColumn(column, tuple(self.trainer.label_names)), split)
            self.reporter.checked(EvalFailure)
        except Unavailable as reason:
            self.skip(str(reason), EvalFailure)
        return first.labelled

    def _run_batches(self, split: str, dataset: Any, first: FirstBatches, *, stock: bool) -> None:
        if not first.to_run:
            raise Unavailable("the evaluation batch contains objects that cannot be pickled")
        stock_step, bounds = evaluating.has_stock_step(self.trainer), IndexBounds(self.setup)
        for inputs, rows in first.to_run:
            batch = batch_facts(inputs, rows)
            if not (candidates := bounds.candidates(batch)) and not stock_step:
                continue
            traced = trace_in_dry_run(
                self.run.dry_run, self.setup, bounds, inputs, batch, candidates, step=evaluation_step
            )
            if traced.unavailable:
                raise Unavailable(traced.unavailable)
            for fact in (*traced.facts, *traced.of_exception):
                if isinstance(fact, IndexOutOfRange) and fact.proven:
                    self._report_batch_fault(
                        split, fact, certain=stock and (self._stock_collator or _is_stored(fact, dataset))
                    )
                    return
            if stock_step and traced.exception is not None:
                self._report(split, traced.exception, rows, certain=stock and self._stock_collator)
                return

    def _report(self, split: str, error: UserCodeError, rows: tuple[int, ...], *, certain: bool) -> None:
        """An exception counts only if a training batch runs in the same kind of dry run."""
        if (text := evaluating.NoOutputsError.TEXT) in str(error):
            fix = "End compute_loss with `return (loss, outputs) if return_outputs else loss`"
            self._fail(EvalFailure(split, text, fix, self.setup.custom_loss))
            return
        if self._control is None:
            raise Unavailable("the evaluation batch raised an exception, but the dry run itself may have caused it")
        dry_run = self.run.dry_run
        try:
            dry_run.run(self._run_control, "real" if dry_run.has_real_weights else "fake")
        except Unavailable as reason:
            raise Unavailable(f"the loss does not run in a dry run ({reason})") from None
        is_same_device = dry_run.on_host and not is_sharded(dry_run.model)
        self._fail(EvalFailure(split, str(error), None, error.location, rows, certain=certain and is_same_device))

    def _run_control(self, subject: Subject) -> None:
        with torch.no_grad():
            subject.loss(copy_to(self._control))

    def _report_batch_fault(self, split: str, fact: Any, *, certain: bool) -> None:
        """Reuses the diagnosis of the batch rules. In preflight, they read these rows themselves."""
        for found in self.reporter.rules.judge(fact, self.setup) if self.live else ():
            if isinstance(found, Finding) and found.severity == "error":
                self._fail(
                    EvalFailure(split, found.message, found.fix, found.location, found.rows, found.rule, certain)
                )

    def _fail(self, failure: EvalFailure) -> None:
        self.run.evaluation_fails = True
        self.emit(failure)

    def _judge_metric(self, labelled: dict[str, bool | None]) -> None:
        trainer = self.trainer
        if (name := trainer.args.metric_for_best_model) is None or not labelled:
            return
        if evaluating.user_adds_metrics(trainer):
            self.skip("a callback or custom trainer code may add the best-model metric", BestMetric)
            return
        computes, adds = trainer.compute_metrics is not None, evaluating.trainer_adds_metrics(trainer)
        self.emit(BestMetric(name, labelled, tuple(trainer.label_names), computes, adds))


def _is_stored(index: IndexOutOfRange, dataset: Any) -> bool:
    """Whether the value is in the stored rows, which means that the collator did not create it."""
    rows = (dataset[row] for row in index.batch.rows)
    return any(isinstance(row, Mapping) and np.isin(index.value, row.get(index.key or "", ())) for row in rows)


def _first_batches(trainer: Any, dataset: Any, setup: Setup, *, on_host: bool) -> FirstBatches:
    if evaluating.has_custom_loader(trainer):
        raise Unavailable("the trainer has a custom evaluation dataloader")
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
        raise Unavailable("reading the evaluation stream might exhaust it")

    def build() -> FirstBatches:
        with nullcontext() if on_host else without_the_device({}):  # A collator may put its batch on the device.
            return _build(trainer, dataset, setup)

    try:
        return DryRun().run(build)
    except UserCodeError as error:
        return FirstBatches(BuildFailure("data set", str(error), error.location))


def _build(trainer: Any, dataset: Any, setup: Setup) -> FirstBatches:
    with user_code():
        dataset, collate = evaluating.loader_parts(trainer, dataset)
        size, total = trainer.args.eval_batch_size, len(dataset)
    if trainer.args.dataloader_num_workers:
        simulate_worker(dataset, trainer.args.dataloader_num_workers)
    if trainer.args.dataloader_drop_last:
        total -= total % size
    fetcher = GuardedFetcher(new_fetcher(dataset, collate), lambda built: built)
    first, bounds = FirstBatches(), IndexBounds(setup)
    for start in range(0, min(total, MAX_ROWS), size):
        collated: CollatedBatch = fetcher.fetch(list(range(start, min(start + size, total))))
        if collated.error is not None:
            if not isinstance(failure := collated.facts[-1], BuildFailure):
                raise Unavailable(failure.reason)
            return FirstBatches(failure)
        if not isinstance(collated.inputs, Mapping) or collated.batch is None or not collated.batch.columns:
            raise Unavailable("the evaluation batch is not a dict of tensors")
        if evaluating.has_stock_step(trainer):
            first.labelled = bool(first.labelled) or evaluating.yields_loss(trainer, collated.inputs)
        if start == 0 or (len(first.to_run) == 1 and bounds.candidates(collated.batch)):
            with suppress(Exception):  # Only a batch that can be pickled can be returned from the dry run.
                first.to_run.append((pickle.loads(pickle.dumps(dict(collated.inputs))), collated.batch.rows))
    return first
