"""The monitors of the `results` family."""

from trainguard.checks.results.monitors.evaluation import EvaluationMonitor
from trainguard.checks.results.monitors.training import TrainingMonitor

MONITORS = (TrainingMonitor, EvaluationMonitor)
