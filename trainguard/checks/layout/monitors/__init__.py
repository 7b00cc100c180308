"""Monitors turn the events of a run into facts. They are called in this order."""

from trainguard.checks.layout.monitors.model_probes import HeadMonitor, PlaceholderMonitor, ProbeMonitor

MONITORS = (
    HeadMonitor,
    PlaceholderMonitor,
    ProbeMonitor,
)
