"""Monitors turn the events of a run into facts. They are called in this order."""

from trainguard.checks.saved.monitors.later_evaluation import LaterEvaluationMonitor
from trainguard.checks.saved.monitors.records import RecordMonitor

MONITORS = (RecordMonitor, LaterEvaluationMonitor)
