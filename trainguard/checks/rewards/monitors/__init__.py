"""Monitors turn the events of a run into facts. They are called in this order."""

from trainguard.checks.rewards.monitors.reference import ReferenceMonitor, SamplerMonitor
from trainguard.checks.rewards.monitors.rewards import RewardCallMonitor, RolloutMonitor

MONITORS = (
    ReferenceMonitor,
    RewardCallMonitor,
    RolloutMonitor,
    SamplerMonitor,
)
