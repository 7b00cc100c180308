"""Monitors turn the events of a run into facts. They are called in this order."""

from trainguard.checks.layout.monitors.model_probes import HeadMonitor
from trainguard.checks.layout.monitors.model_probes import PlaceholderMonitor
from trainguard.checks.layout.monitors.model_probes import ProbeMonitor

MONITORS = (
    HeadMonitor,
    PlaceholderMonitor,
    ProbeMonitor,
)
