"""Monitors turn the events of a run into facts. They are called in this order."""

from trainguard.checks.saved.monitors.records import RecordMonitor

MONITORS = (RecordMonitor,)
