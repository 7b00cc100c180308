"""Rehearses the first evaluation."""

from collections.abc import Mapping
from typing import Any

from trainguard.batches.collate import CollatedBatch
from trainguard.compat.transformers_ import evaluating
from trainguard.facts.batch import BuildFailure
from trainguard.facts.run import BestMetric, EvalFailure
from trainguard.findings import Finding
from trainguard.inspection.source import describe, raised_at
from trainguard.monitors.base import Monitor
from trainguard.probes.evaluation import NotRehearsedError, opening_batches, run_batches


class FirstEvaluation(Monitor):
    facts = (EvalFailure, BestMetric)

    def setup(self) -> None:
        self._due = True

    def preflight(self) -> None:
        self.before_update()

    def before_update(self) -> None:
        """By now a training batch has passed, so a fault that both splits share has been named by its own rule."""
        if self._due:
            self._due = False
            trainer = self.run.trainer
            if trainer is not None and trainer.args.eval_strategy != "no" and trainer.eval_dataset is not None:
                self._rehearse(trainer)

    def _rehearse(self, trainer: Any) -> None:
        if evaluating.has_own_evaluation(trainer):
            self.guard.skip("the trainer has its own evaluation code", EvalFailure)
            return
        data = trainer.eval_dataset
        splits = {f"eval_{name}": rows for name, rows in data.items()} if isinstance(data, dict) else {"eval": data}
        labelled: dict[str, bool | None] = dict.fromkeys(splits)
        for split, dataset in splits.items():
            try:
                parcels = opening_batches(trainer, dataset)
                if parcels and parcels[-1].error is not None:
                    self._retell(split, next(fact for fact in parcels[-1].facts if isinstance(fact, BuildFailure)))
                elif parcels and all(isinstance(parcel.batch, Mapping) for parcel in parcels):
                    if evaluating.has_stock_step(trainer):
                        labelled[split] = any(evaluating.yields_loss(trainer, parcel.batch) for parcel in parcels)
                    self._run(trainer, split, parcels)
            except NotRehearsedError as reason:
                self.guard.skip(str(reason), EvalFailure)
        if (name := trainer.args.metric_for_best_model) is None or not splits:
            return
        if evaluating.user_adds_metrics(trainer):
            self.guard.skip("a callback or the trainer's own code may add the best-model metric", BestMetric)
            return
        computes = trainer.compute_metrics is not None
        adds = evaluating.trainer_adds_metrics(trainer)
        self.guard.feed(BestMetric(name, labelled, tuple(trainer.label_names), computes, adds))

    def _run(self, trainer: Any, split: str, parcels: list[CollatedBatch]) -> None:
        guard, setup = self.guard, self.guard.judge.setup
        if not (guard.live or setup.custom_loss):
            return
        outcome = run_batches(trainer, guard.rehearsal, setup, parcels, real=guard.live)
        if outcome.overrun is not None:
            self._retell(split, outcome.overrun)
        elif isinstance(error := outcome.error, evaluating.NoOutputsError):
            fix = "end compute_loss with `return (loss, outputs) if return_outputs else loss`"
            guard.feed(EvalFailure(split, str(error), fix, setup.custom_loss))
        elif error is not None:
            guard.feed(EvalFailure(split, describe(error), None, raised_at(error, prefer_own=True), outcome.rows))

    def _retell(self, split: str, fact: Any) -> None:
        """Pass on the diagnosis of the batch rules. In preflight they read these rows themselves."""
        for found in self.guard.judge(fact) if self.guard.live else ():
            if isinstance(found, Finding) and found.severity == "error":
                self.guard.feed(EvalFailure(split, found.message, found.fix, found.location, found.rows, found.rule))
