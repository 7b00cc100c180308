"""Collects the mean cross-entropy of the first steps of a pretrained language model."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import isfinite
from statistics import mean
from typing import Any

from trainguard.checks.monitor import Run
from trainguard.checks.update.facts.losses import FirstLosses
from trainguard.checks.update.monitors.step.loss_log import Step
from trainguard.checks.update.readers.first_losses import is_pretrained_language_model, with_possible_causes
from trainguard.checks.update.readers.model_loss import ModelLossReader
from trainguard.compat import models
from trainguard.compat.ownership import user_method
from trainguard.compat.transformers_ import loading
from trainguard.core.facts.batch import IGNORE, Batch
from trainguard.engine.reporter import Reporter

FIRST_STEPS = 2
_UNKNOWN_LOSS = "the loss is not known to be a mean cross-entropy"


class FirstLossWatch:
    """Uses the losses of the steps. Custom loss code may scale those or add to them, so it needs a `model_loss`."""

    def __init__(self, run: Run, reporter: Reporter, model_loss: ModelLossReader | None) -> None:
        self._run, self._reporter, self._model_loss = run, reporter, model_loss
        self._losses: list[float] = []
        self.done = False

    def before_forward(self) -> None:
        if self._model_loss is not None and not self.done:
            with self._contained():
                self._model_loss.before_forward()

    def after_forward(self, loss: Any, batch: Batch) -> None:
        if self._model_loss is not None and not self.done:
            with self._contained():
                if not self._model_loss.after_forward(loss, batch):
                    self._skip("the loss is not computed from the model's cross-entropy on the batch's labels")

    def before_update(self, step: Step, batch: Batch) -> None:
        number, loss, _, rows = step
        if self.done or number != len(self._losses) + 1 or "labels" not in batch.columns:
            self.done = True
            return
        with self._contained():
            if self._model_loss is not None and not isfinite(loss := self._model_loss.take_mean()):
                self._skip("one of the first steps has no finite loss that could be read")
                return
            self._losses.append(loss)
            if number == FIRST_STEPS:
                self.done = True
                self._emit(rows, batch)

    def close(self) -> None:
        if self._model_loss is not None:
            self._model_loss.close()

    def _emit(self, rows: tuple[int, ...], batch: Batch) -> None:
        # Trainer weights each rank's loss by its share of the targets, so only their mean is a cross-entropy.
        of_ranks = self._run.sync.gather("opening", self._losses) if self._model_loss is None else None
        losses = tuple(map(mean, zip(*of_ranks or [self._losses], strict=True)))
        if all(map(isfinite, losses)):
            setup = self._reporter.setup
            first = FirstLosses(losses, rows, answer_tokens=_answer_tokens(batch) if setup.model.causal else None)
            self._reporter.emit(with_possible_causes(first, self._run.model, setup))

    def _skip(self, reason: str) -> None:
        self.done = True
        self._reporter.skip(reason, FirstLosses)

    @contextmanager
    def _contained(self) -> Iterator[None]:
        """A bug here ends this watch, and not the checks of every step."""
        with self._reporter.catch_internal(FirstLosses):
            try:
                yield
            except Exception:
                self.done = True
                self.close()
                raise


def _answer_tokens(batch: Batch) -> float | None:
    labels = batch.columns["labels"]
    if labels.high is None or len(labels.shape) != 2:
        return None
    trained = batch.array("labels") != IGNORE
    answers = (trained[:, 1:] & ~trained[:, :-1]).sum()
    return float(trained.sum() / answers) if answers and not trained[:, 0].any() else None


def watch_first_losses(run: Run, reporter: Reporter) -> FirstLossWatch | None:
    """None if the first losses cannot be judged."""
    setup, model = reporter.setup, run.model
    if not (reporter.wants(FirstLosses) and setup.model.vocabulary and setup.model.stock):
        return None
    if run.trainer is None or setup.label_smoothing:
        reporter.skip(_UNKNOWN_LOSS, FirstLosses)
    elif not loading.knows_loaded(model):
        reporter.skip(loading.NOT_RECORDED, FirstLosses)
    elif setup.model.virtual_tokens or not is_pretrained_language_model(model) or run.trainer.state.global_step:
        return None
    elif not setup.custom_loss:
        return FirstLossWatch(run, reporter, None)
    elif run.traceable and not user_method(models.without_adapters(model), "loss_function"):
        return FirstLossWatch(run, reporter, ModelLossReader(run.dry_run.model, causal=setup.model.causal))
    else:
        reporter.skip(_UNKNOWN_LOSS, FirstLosses)
    return None
