"""Monitors turn the events of a run into facts. They are called in this order."""

from trainguard.checks.rewards.monitors.reference import ReferenceMonitor
from trainguard.checks.rewards.monitors.rewards import RewardCallMonitor
from trainguard.checks.rewards.monitors.rewards import RolloutMonitor
from trainguard.checks.rewards.monitors.reference import SamplerMonitor

MONITORS = (
    ReferenceMonitor,
    RewardCallMonitor,
    RolloutMonitor,
    SamplerMonitor,
)
