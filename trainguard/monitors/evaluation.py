"""Tries the first evaluation in dry runs."""

from typing import Any

from trainguard.compat.ownership import is_user_defined
from trainguard.compat.transformers_ import evaluating
from trainguard.facts.batch import Batch
from trainguard.facts.run import BestMetric, EvalFailure
from trainguard.findings import Finding
from trainguard.inspection.batch import copy_to
from trainguard.isolation.dry_run import Unavailable
from trainguard.monitors.base import DONE, Monitor
from trainguard.probes.evaluation import OpeningBatches, is_stored, opening_batches, run_batches


class EvaluationMonitor(Monitor):
    facts = (EvalFailure, BestMetric)
    _control: Any = None

    def prepare(self) -> None:
        trainer = self.trainer
        self._due = trainer is not None and trainer.args.eval_strategy != "no" and trainer.eval_dataset is not None

    def preflight(self) -> None:
        self.before_update()

    def batch(self, inputs: Any, batch: Batch) -> Any:
        self._control = copy_to(inputs) if self._due and self.live else None
        return DONE

    def before_update(self) -> Any:
        """By now a training batch has passed, so a fault that both splits share has been named by its own rule."""
        if self._due and evaluating.has_own_evaluation(self.trainer):
            self.skip("the trainer has its own evaluation code", EvalFailure)
        elif self._due:
            data = self.trainer.eval_dataset
            splits = {f"eval_{name}": rows for name, rows in data.items()} if isinstance(data, dict) else {"eval": data}
            self._judge_metric({split: self._try(split, dataset) for split, dataset in splits.items()})
        self._due, self._control = False, None
        return DONE

    def _try(self, split: str, dataset: Any) -> bool | None:
        """Returns whether its batches yield a loss."""
        trainer, opening = self.trainer, OpeningBatches()
        stock_data, stock_collator = (
            evaluating.has_stock_data(trainer, dataset),
            not is_user_defined(trainer.data_collator),
        )
        try:
            opening = opening_batches(trainer, dataset, self.setup)
            if (failure := opening.failure) is not None:
                stored = failure.fault is not None and failure.fault.kind == "none"
                self._pass_on(split, failure, certain=stock_data and (stock_collator or stored))
            elif self.live or self.setup.custom_loss:
                outcome = run_batches(self.run.dry_run, self.setup, opening, self._control)
                stock = stock_data and self.setup.library_pass
                if (index := outcome.index) is not None:
                    self._pass_on(split, index, certain=stock and (stock_collator or is_stored(index, dataset)))
                elif (error := outcome.error) is not None and (text := evaluating.NoOutputsError.TEXT) in str(error):
                    fix = "end compute_loss with `return (loss, outputs) if return_outputs else loss`"
                    self.emit(EvalFailure(split, text, fix, self.setup.custom_loss))
                elif error is not None:
                    certain = stock and stock_collator and self.run.dry_run.on_host
                    self.emit(EvalFailure(split, str(error), None, error.location, outcome.rows, certain=certain))
        except Unavailable as reason:
            self.skip(str(reason), EvalFailure)
        return opening.labelled

    def _pass_on(self, split: str, fact: Any, *, certain: bool) -> None:
        """Give the diagnosis of the batch rules. In preflight they read these rows themselves."""
        for found in self.reporter.rules.judge(fact, self.setup) if self.live else ():
            if isinstance(found, Finding) and found.severity == "error":
                self.emit(EvalFailure(split, found.message, found.fix, found.location, found.rows, found.rule, certain))

    def _judge_metric(self, labelled: dict[str, bool | None]) -> None:
        trainer = self.trainer
        if (name := trainer.args.metric_for_best_model) is None or not labelled:
            return
        if evaluating.user_adds_metrics(trainer):
            self.skip("a callback or the trainer's own code may add the best-model metric", BestMetric)
            return
        computes, adds = trainer.compute_metrics is not None, evaluating.trainer_adds_metrics(trainer)
        self.emit(BestMetric(name, labelled, tuple(trainer.label_names), computes, adds))
