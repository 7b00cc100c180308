"""Measures how good the model is in each evaluation, during training or outside it."""

from typing import Any

from trainguard.checks.monitor import DONE, Evaluation
from trainguard.checks.results.monitors import progress
from trainguard.checks.results.monitors.base import ResultMonitor
from trainguard.checks.results.monitors.evaluated import EvaluationCounts, metrics_of
from trainguard.checks.results.monitors.pooling import pooled
from trainguard.checks.results.readers.inputs import read_inputs
from trainguard.checks.results.readers.tokens import own_targets
from trainguard.compat import accelerate_
from trainguard.core.facts.batch import Batch
from trainguard.core.results.log import Measurement


class EvaluationMonitor(ResultMonitor):
    """It leaves out `predict`, whose labels may be placeholders, and evaluations of training rows."""

    without_training = True
    gathers = ("evaluated",)

    def prepare(self) -> None:
        super().prepare()
        self._evaluation = Evaluation()
        self._counts: EvaluationCounts | None = None

    def evaluation_start(self, evaluation: Evaluation) -> None:
        self._evaluation, self._counts = evaluation, None
        if evaluation.is_held_out:
            model = self.setup.model
            is_masked = bool(model.vocabulary) and not (model.causal or model.encoder_decoder)
            self._counts = EvaluationCounts(self.matcher, self._step(), is_masked=is_masked)

    def evaluation_batch(self, batch: Batch) -> Any:
        if (counts := self._counts) is None or self.on_xla:
            return DONE
        evaluation, tap, accelerator = self._evaluation, self.shared.tap, self.run.accelerator
        tap.listener = None
        if not counts.batches:
            counts.inputs = read_inputs(batch, self.shared.match.columns)
            if evaluation.on_all_ranks is None:  # A prepared loader gives each rank a part of the rows.
                loader = accelerate_.active_loader(accelerator)
                evaluation.on_all_ranks = loader is not None and id(loader) != self.shared.loader
        size = next((column.shape[0] for column in batch.columns.values() if column.shape), 0)
        rows = accelerate_.own_rows(accelerator, size) if evaluation.on_all_ranks else size
        counts.note_batch(batch, rows)
        if self.has_token_loss and (tokens := own_targets(batch, self.setup.model, rows)) is not None:
            counts.add_targets(tokens)
        elif rows and self.watches and (watched := self.matcher.evaluation_pass(batch, rows)) is not None:
            counts.add_pass(watched)
            tap.install(self.run.model if evaluation.model is None else evaluation.model)
            tap.listener = watched.see
        return None

    def evaluation_loss(self, loss: Any) -> None:
        if self._counts is not None and not self.on_xla:
            self._counts.add_loss(loss)

    def evaluation_end(self, evaluation: Evaluation) -> None:
        counts, self._counts, shared = self._counts, None, self.shared
        self.stop_listening()
        if counts is None or not evaluation.completed:
            return
        loss, metrics = metrics_of(evaluation.metrics, evaluation.name)
        share = counts.finish(loss)
        shares = self.run.sync.gather("evaluated", share) if evaluation.on_all_ranks else None
        share = pooled(shares or [share])
        if share.counts is None and share.loss is None and not metrics:
            return
        name, is_paired = shared.sets.name(evaluation.name, share.fingerprint, counts.step, trains=shared.trains)
        if not shared.trains and not counts.step:
            progress.note_model(self.results, self.run.dry_run.model)
        losses = share.losses if is_paired else ()
        self.add(Measurement(name, counts.step, share.counts, share.loss, losses, metrics, share.inputs))
        if not shared.trains and self.results.kept_step is not None:
            self.emit_end()

    def _step(self) -> int:
        """How many updates the weights have had. A Trainer may have loaded its best checkpoint at the end."""
        if self.trainer is None:
            return self.run.updates
        return self.results.kept_step or int(self.trainer.state.global_step)
