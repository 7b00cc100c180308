"""Measures how good the model is on sampled training batches."""

from collections import deque
from dataclasses import replace
from math import isfinite
from statistics import fmean
from typing import Any

import numpy as np

from trainguard.checks.monitor import DONE, WAKE
from trainguard.checks.results.monitors import progress, window
from trainguard.checks.results.monitors.base import ResultMonitor
from trainguard.checks.results.monitors.evaluated import EvaluationSets
from trainguard.checks.results.monitors.pooling import Share, pooled
from trainguard.checks.results.readers.inputs import Inputs, read_inputs
from trainguard.checks.results.readers.tokens import own_targets
from trainguard.checks.results.readers.watched_pass import WatchedPass
from trainguard.compat import accelerate_
from trainguard.core.facts.batch import Batch
from trainguard.core.results.counts import Counts, TokenCounts
from trainguard.core.results.log import TRAIN, Measurement, recent_losses

_FIRST_MEASUREMENT, _FIRST_STEPS = 8, 2
# Passes are read in groups where nothing depends on them yet, which is faster as the code stays in the CPU cache.
_READ_TOGETHER, _MAX_UNREAD = 8, 64


class TrainingMonitor(ResultMonitor):
    """The hooks of a step are off until `sample` wakes them.

    The ranks meet for each measurement, so when one is due depends only on the numbers of the step and the batch.
    """

    gathers = ("counted",)

    def prepare(self) -> None:
        super().prepare()
        self._window, self._targets = window.Window(), window.SampledTargets()
        self._unread: deque[tuple[int, WatchedPass]] = deque(maxlen=_MAX_UNREAD)
        self._inputs: Inputs = ""
        self._others: list[Share] = []
        """What the other ranks had counted at the last measurement."""
        self._counted: set[int] = set()
        """The numbers of the coming batches that are counted."""
        self._is_due = False
        self._first_step = self._next_step = self._epochs = self._planned_batches = 0

    def start(self) -> None:
        data, shared = self.reporter.report._data, self.shared
        self._first_step = 0 if self.trainer is None else self.trainer.state.global_step
        self._next_step = self._first_step + _FIRST_MEASUREMENT
        if self.trainer is not None:
            steps = self.trainer.state.max_steps - self._first_step
            self._planned_batches = steps * self.trainer.args.gradient_accumulation_steps
        data.results = progress.continued(data.results, self._first_step)
        progress.note_model(data.results, self.run.dry_run.model)
        shared.trains, shared.sets = True, shared.sets if data.results.splits else EvaluationSets()
        shared.match.reset()
        if self.on_xla and not self.has_token_loss:
            self.skip("predictions are not counted on XLA, where each read compiles a graph", *self.facts)

    def epoch(self) -> None:
        if self.trainer is None:
            self.results.epochs = self._epochs or None
        self._epochs += 1
        if self.watches and self.setup.custom_loss:
            self.shared.tap.install(self.run.model)

    def data_end(self, batches: int) -> None:
        if self.trainer is None:
            self.results.epochs = self._epochs

    def sample(self, batch: Batch) -> Any:
        if self.setup.generates:
            return DONE
        if self.has_token_loss and (tokens := own_targets(batch, self.setup.model)) is not None:
            self._targets.add(len(batch.rows) or batch.columns["labels"].shape[0], tokens)
        if batch.number % window.PERIOD and batch.number > 1:
            return None
        self._is_due = (self.reporter.step or 0) >= self._next_step
        if self._is_due or batch.number == 1:
            self._inputs = read_inputs(batch, self.shared.match.columns)
            self.shared.loader = id(accelerate_.active_loader(self.run.accelerator))
        last = window.last_counted(batch.number, self._planned_batches)
        if last and self.watches and not self.matcher.has_given_up:
            self._counted.update(range(batch.number, last + 1))
            return WAKE
        return WAKE if self._is_due else None

    def forward(self, batch: Batch) -> Any:
        tap = self.shared.tap
        self.stop_listening()
        if batch.number in self._counted and not self.matcher.has_given_up:
            watched = self.matcher.training_pass(batch, tap.bugs)
            self._unread.append((self.reporter.step or 0, watched))
            tap.install(self.run.model)
            tap.listener = watched.see
        self._counted.difference_update([number for number in self._counted if number <= batch.number])
        return None if self._counted else DONE

    def loss(self, loss: Any, batch: Batch) -> Any:
        if self._unread and self.shared.match.reading is None:
            self.matcher.note_loss(self._unread[-1][1], loss)
        return None if self._counted and self.shared.match.reading is None else DONE

    def before_update(self) -> Any:
        """The step's losses have just been read, so the copies have arrived."""
        self.stop_listening()
        if self._is_due:
            self._measure(self.reporter.step or 0, meets=True)
        elif len(self._unread) >= _READ_TOGETHER or not self.matcher.is_settled:
            self._read_all()
        return None if self._counted else DONE

    def stop_listening(self) -> None:
        super().stop_listening()
        if self._unread:
            self._unread[-1][1].close()

    def pause(self) -> None:
        self.shared.tap.remove()
        self._unread.clear()
        step = self._last_step()
        if self.run.sync.ranks.size == 1 and not self.run.interrupted and step >= self._next_step:
            self._measure(step, meets=False)

    def report_read(self) -> None:
        if (step := self._last_step()) > self._first_step:
            schedule = self._is_due, self._next_step  # It must stay the same on all ranks.
            self._measure(step, meets=False)
            self._is_due, self._next_step = schedule
            self.emit_end()

    def end(self) -> None:
        """A loop ends when its guard is deleted, which the ranks need not do together."""
        results = self.results
        if (step := self._last_step()) <= self._first_step:
            return
        if self.trainer is not None:
            progress.note_trainer(results, self.trainer)
            progress.note_ending(results, self.trainer)
        elif not results.held_out or self.run.saved_last_weights:
            results.kept_step = step
        self._measure(step, meets=self.trainer is not None)
        self.emit_end()

    def close(self) -> None:
        super().close()
        self._unread.clear()

    def _read_all(self) -> None:
        while self._unread:
            self._read(*self._unread.popleft())

    def _read(self, step: int, watched: WatchedPass) -> None:
        match, results = self.shared.match, self.results
        before = match.reading
        with np.errstate(all="ignore"):
            counted = self.matcher.count_training(watched)
        if before is not None and match.reading is None:  # What was counted so far is not what the loss trains.
            self._window, self._others, results.first_loss = window.Window(), [], None
            for split, known in results.splits.items():
                results.splits[split] = [replace(each, counts=None, score=None) for each in known]
        elif counted is not None:
            self._window.add(step, counted)
            if step <= _FIRST_STEPS and isinstance(first := counted.sums.counts(), TokenCounts):
                results.first_loss = results.first_loss or first.loss / first.tokens

    def _measure(self, step: int, *, meets: bool) -> None:
        self._read_all()
        first, sync = self._first_step, self.run.sync
        losses = recent_losses(self.reporter.report._data.losses.points, step, first)
        share = Share(self._counts(step, losses), fmean(losses) if losses else None, inputs=self._inputs)
        if meets and sync.ranks.size > 1:
            shares = sync.gather("counted", share) or []
            self._others = [each for rank, each in enumerate(shares) if rank != sync.ranks.rank]
        share, self.results.step = pooled([share, *self._others]), step
        if self.trainer is not None:
            progress.note_trainer(self.results, self.trainer)
        later = window.next_measurement(step - first, self.results.planned, of_losses=self.has_token_loss)
        self._is_due, self._next_step = False, first + later
        if share.counts is not None:
            self.add(Measurement(TRAIN, step, share.counts, share.loss, inputs=share.inputs))

    def _counts(self, step: int, losses: list[float]) -> Counts | None:
        if not self.has_token_loss:
            return self._window.counts(step, self._first_step)
        opening = self.reporter.report._data.losses.points[:_FIRST_STEPS]
        if first := [loss for at, loss, _ in opening if at <= _FIRST_STEPS and isfinite(loss)]:
            self.results.first_loss = self.results.first_loss or fmean(first)
        return self._targets.counts(losses, self.trainer.args.gradient_accumulation_steps)

    def _last_step(self) -> int:
        return self.run.updates if self.trainer is None else int(self.trainer.state.global_step)
