"""Monitors turn the events of a run into facts. They are called in this order."""

from trainguard.checks.ranks.monitors.ranks import CollectiveMonitor
from trainguard.checks.ranks.monitors.ranks import ConsistencyMonitor
from trainguard.checks.ranks.monitors.ranks import LaunchMonitor

MONITORS = (
    CollectiveMonitor,
    ConsistencyMonitor,
    LaunchMonitor,
)
