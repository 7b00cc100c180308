"""An exception in the model or the loss that no rule explains. It becomes a finding only if it ends the run."""

import re
from dataclasses import dataclass, replace
from typing import Any

from trainguard.checks.batch.readers.failing_rows import BatchRunner, Build
from trainguard.checks.rewards.facts import RewardFailure
from trainguard.checks.rewards.readers.reward_functions import read_failure
from trainguard.compat.models import is_out_of_memory
from trainguard.core.facts.batch import Batch
from trainguard.core.facts.forward import FailedPass
from trainguard.core.findings import Finding, TrainGuardError
from trainguard.engine.reporter import Reporter
from trainguard.inspection.source import causes, describe, raised_at
from trainguard.isolation.dry_run import UserCodeError
from trainguard.probes.model_dry_run import ModelDryRun, Subject
from trainguard.probes.steps import evaluation_step

_CLUSTER_ERROR = re.compile(r"gloo|nccl|DistBackendError|DistNetworkError|SignalException", re.IGNORECASE)


@dataclass
class FailedStep:
    """It does not keep the exception, whose frames hold the pass's tensors."""

    identity: int
    error: UserCodeError
    batch: Batch
    step: int | None
    split: str | None
    reward: RewardFailure | None
    """Set if a reward function raised the exception."""
    build: Build | None = None

    @classmethod
    def of(cls, error: BaseException, batch: Batch, reporter: Reporter, trainer: Any) -> "FailedStep | None":
        """None for an exception that says nothing about the model or the data."""
        if not isinstance(error, Exception) or isinstance(error, TrainGuardError) or is_out_of_memory(error):
            return None
        if _CLUSTER_ERROR.search(text := describe(error)):
            return None
        described = UserCodeError(text, raised_at(error, prefer_user_code=True))
        reward = read_failure(trainer, error) if reporter.setup.generates else None
        return cls(id(error), described, batch, reporter.step, reporter.split, reward)

    def caused(self, error: BaseException) -> bool:
        return any(id(cause) == self.identity and describe(cause) == str(self.error) for cause in causes(error))

    def report(self, reporter: Reporter, dry_run: ModelDryRun) -> None:
        if any(self._is_at_this_step(known) for known in reporter.report.findings):
            return
        fact: Any = self.reward and replace(self.reward, rows=self.batch.rows)
        if fact is None and reporter.wants(FailedPass):
            passes = BatchRunner(dry_run, reporter.setup, Subject.loss if self.split == "train" else evaluation_step)
            fact = passes.fact_for(self.error, self.batch, None)
            with reporter.catch_internal(FailedPass):
                fact = passes.fact_for(self.error, self.batch, None if reporter.setup.generates else self.build)
        results = reporter.rules.judge(fact, reporter.setup)
        reporter.add((replace(r, step=self.step) if isinstance(r, Finding) else r for r in results), self.split)

    def _is_at_this_step(self, known: Finding) -> bool:
        """With `on_error="warn"`, the run continues into the exception that an earlier error predicted."""
        return known.severity == "error" and (known.step, known.split) == (self.step, self.split)
