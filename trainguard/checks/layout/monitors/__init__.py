"""Monitors turn the events of a run into facts. They are called in this order."""

from trainguard.checks.layout.monitors.heads import HeadMonitor
from trainguard.checks.layout.monitors.probes import ProbeMonitor

MONITORS = (
    HeadMonitor,
    ProbeMonitor,
)
