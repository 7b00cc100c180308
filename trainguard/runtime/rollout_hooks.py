"""Runs the batch rules on the prompts and completions of GRPO and RLOO, whose loaders yield rows, not tokens."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from trainguard.batches.prompts import prompt_batch
from trainguard.checks.batch.readers.generation import may_overrun, watching_embeddings
from trainguard.compat import trl_rollouts
from trainguard.compat.patcher import Patcher
from trainguard.core.facts.batch import Batch
from trainguard.core.facts.forward import IndexOutOfRange
from trainguard.runtime.guard import Guard

Method = Callable[..., Any]
Ids = Sequence[Sequence[int]]


class RolloutHooks:
    """Embeddings are hooked only when the ids or lengths, which are on the CPU anyway, may be out of range."""

    def __init__(self, guard: Guard, patcher: Patcher) -> None:
        trainer = guard.run.trainer
        self._guard, self._reporter, self._bounds = guard, guard.reporter, guard.run.bounds
        self._limit = trl_rollouts.completion_limit(trainer) or 0
        self._generation: ExitStack | None = None
        self._suspect: dict[bool, Batch | None] = {}
        """For training and for evaluation: the latest generated batch, if one of its indices may be out of range."""
        trl_rollouts.wrap_generation(trainer, patcher, self._generate)
        trl_rollouts.wrap_log_probabilities(trainer, patcher, self._log_probabilities)
        trl_rollouts.before_generating(trainer, patcher, self._before_turn)

    def _generate(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        try:
            with ExitStack() as self._generation:
                result = original(*args, **kwargs)
        finally:
            self._generation = None
        try:
            self._judge(*result[:2])
        except Exception as error:
            self._reporter.failed(error, "batch")
        if self._reporter.pending.fatal:
            self._guard.sync.raise_without_sync()
        return result

    def _before_turn(self, prompts: Ids) -> None:
        try:
            if self._generation is not None and self._may_overrun(prompts, max(map(len, prompts)) + self._limit):
                self._generation.close()
                watch = watching_embeddings(self._bounds, self._batch_of(prompts), self._limit, self._stop)
                self._generation.enter_context(watch)
        except Exception as error:
            self._reporter.failed(error, "batch")

    def _judge(self, prompts: Ids, completions: Ids) -> None:
        length = max(map(len, prompts)) + max(map(len, completions))
        suspect = None
        if self._may_overrun([*prompts, *completions], length):
            suspect = self._batch_of([[*first, *rest] for first, rest in zip(prompts, completions, strict=True)])
        guard, trains = self._guard, self._reporter.split == "train"
        self._suspect[trains] = suspect
        self._reporter.report.coverage.tokens += sum(map(len, prompts)) + sum(map(len, completions))
        if suspect or not trains or not guard.monitors.skip_unsampled_batch():
            guard.checker.check_prompts(prompt_batch(prompts, guard.batch.rows, self._reporter.setup))

    def _log_probabilities(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        if (batch := self._suspect.get(self._reporter.split == "train")) is None:
            return original(*args, **kwargs)
        with watching_embeddings(self._bounds, batch, 0, self._stop):
            return original(*args, **kwargs)

    def _may_overrun(self, rows: Ids, length: int) -> bool:
        rows = list(filter(len, rows))
        return may_overrun(self._bounds, min(map(min, rows), default=0), max(map(max, rows), default=0), length)

    def _batch_of(self, rows: Ids) -> Batch:
        batch = prompt_batch(rows, self._guard.batch.rows, self._reporter.setup).batch
        assert batch is not None
        return batch

    def _stop(self, index: IndexOutOfRange) -> None:
        self._reporter.emit(index)
        if self._reporter.pending.fatal:
            self._guard.sync.raise_without_sync()
