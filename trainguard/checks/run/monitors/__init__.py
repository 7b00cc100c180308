"""Monitors turn the events of a run into facts. They are called in this order."""

from trainguard.checks.run.monitors.best_metric import BestMetricMonitor
from trainguard.checks.run.monitors.checkpoints import CheckpointMonitor
from trainguard.checks.run.monitors.continuation import ContinuationMonitor
from trainguard.checks.run.monitors.evaluation import EvaluationMonitor
from trainguard.checks.run.monitors.first_save import FirstSaveMonitor
from trainguard.checks.run.monitors.metrics import MetricsMonitor
from trainguard.checks.run.monitors.resumability import ResumabilityMonitor
from trainguard.checks.run.monitors.resume import ResumeMonitor
from trainguard.checks.run.monitors.run_end import RunEndMonitor

MONITORS = (
    BestMetricMonitor,
    CheckpointMonitor,
    EvaluationMonitor,
    FirstSaveMonitor,
    MetricsMonitor,  # After `EvaluationMonitor`, which reports a batch that cannot be built or run.
    ResumabilityMonitor,  # After `CheckpointMonitor`, whose findings suppress its own.
    ResumeMonitor,
    ContinuationMonitor,  # After `ResumeMonitor`, whose finding about missing tensors it does not repeat.
    RunEndMonitor,
)
