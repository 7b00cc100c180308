"""For a trainer that generates: tokenizes the prompts of one split as the trainer does, and checks them.

The sampler is left out, as it only repeats each row.
"""

from collections.abc import Callable, Iterator, Sized
from functools import partial
from itertools import islice
from typing import Any

from trainguard.batches.collate import CollatedBatch
from trainguard.batches.prompts import prompt_batch
from trainguard.checks.batch.facts import BuildFailure, EmptyData
from trainguard.checks.config.facts import Conflict
from trainguard.compat import trl_rollouts
from trainguard.core.facts.batch import Batch
from trainguard.core.facts.forward import IndexOutOfRange
from trainguard.isolation.dry_run import UserCodeError, user_code
from trainguard.preflight.scan.passes import PassCheck
from trainguard.preflight.scan.reader import STREAM_ROWS
from trainguard.preflight.scan.summary import SplitStats
from trainguard.runtime.guard import Guard

BATCH_ROWS = 8


class PromptReader:
    def __init__(self, guard: Guard, dataset: Any) -> None:
        self._guard, self._reporter, self._trainer, self._dataset = guard, guard.reporter, guard.run.trainer, dataset
        self._stats, self._passes = SplitStats(), PassCheck(guard, None)
        self._longest: Batch | None = None

    def read(self, max_rows: int | None) -> dict[str, Any]:
        reporter, total = self._reporter, len(self._dataset) if isinstance(self._dataset, Sized) else None
        count = max_rows or total or STREAM_ROWS
        try:
            for rows in self._batches(count):
                if not self._examine(rows):
                    return self._stats.summary(None, None)
        except UserCodeError as error:
            numbers = tuple(range(self._stats.rows, self._stats.rows + 1))
            reporter.emit(BuildFailure("data set", str(error), error.location, numbers))
        if self._stats.rows == count != total:
            reporter.skip(f"only the first {count:,} {reporter.split} rows were read", Batch, IndexOutOfRange)
        elif not self._stats.rows and reporter.report.verdict != "fail":
            reporter.emit(EmptyData())
        elif reporter.split == "train":
            self._guard.monitors.send_data_end()
            self._require_a_generation_batch(self._stats.rows)
        self._passes.conclude()
        self._check_longest_completion()
        return self._stats.summary(None, None)

    def worst(self) -> Callable[[int], Any] | None:
        """The longest prompt with completions that reach the length limit, as a function of the batch size."""
        if self._longest is None:
            return None
        return partial(trl_rollouts.longest_inputs, self._trainer, self._longest.columns["input_ids"].shape[1])

    def _batches(self, count: int) -> Iterator[list[Any]]:
        with user_code():
            stream = islice(self._dataset, count)
        while True:
            with user_code():
                rows = list(islice(stream, BATCH_ROWS))
            if not rows:
                return
            yield rows

    def _examine(self, rows: list[Any]) -> bool:
        """False if the policy's prompts cannot be derived from the rows."""
        checker, stats, collated = self._guard.checker, self._stats, CollatedBatch()
        collated.inputs = rows
        checker.check(collated)
        is_custom = trl_rollouts.has_own_rollouts(self._trainer) or not trl_rollouts.needs_prompt_column(self._trainer)
        if is_custom:
            self._reporter.skip("your custom code may build different prompts during training", Batch, IndexOutOfRange)
        if "prompt" not in rows[0]:
            return False
        try:
            with user_code():
                prompts = trl_rollouts.prompt_ids(self._trainer, rows)
        except UserCodeError:
            if is_custom:
                return False
            for row in rows:  # The first that raises alone is the one to name.
                with user_code():
                    trl_rollouts.prompt_ids(self._trainer, [row])
                stats.rows += 1
            raise
        collated = prompt_batch(prompts, range(stats.rows, stats.rows + len(rows)), self._reporter.setup)
        batch = checker.check_prompts(collated)
        self._reporter.report.coverage.tokens += sum(map(len, prompts))
        self._passes.add(collated.inputs, batch, is_real=True)
        stats.add(batch)
        stats.rows += len(rows)
        self._longest = max(self._longest or batch, batch, key=lambda each: each.columns["input_ids"].shape[1])
        return True

    def _require_a_generation_batch(self, rows: int) -> None:
        args = self._trainer.args
        needed = (getattr(args, "generation_batch_size", None) or 0) // (getattr(args, "num_generations", None) or 1)
        if rows < needed:
            problem = f"Too few prompts for one step: a generation batch needs {needed:,}, but the dataset has {rows:,}"
            fix = "Add prompts, or lower per_device_train_batch_size or gradient_accumulation_steps"
            self._reporter.emit(
                Conflict("per_device_train_batch_size", "args.per_device_train_batch_size", problem, fix)
            )

    def _check_longest_completion(self) -> None:
        bounds, batch, limit = self._guard.run.bounds, self._longest, trl_rollouts.completion_limit(self._trainer)
        if batch is None or bounds.positions is None or not limit:
            return
        (embedding, room), length = bounds.positions, bounds.length(batch, "input_ids")
        if length <= room < length + limit:
            index = IndexOutOfRange("position", length + limit, room, embedding.path, "input_ids", batch, False, limit)
            self._reporter.emit(index)
