"""Monitors turn the events of a run into facts. They are called in this order."""

from trainguard.checks.rewards.monitors.reference import ReferenceMonitor
from trainguard.checks.rewards.monitors.reward_calls import RewardCallMonitor
from trainguard.checks.rewards.monitors.rollouts import RolloutMonitor
from trainguard.checks.rewards.monitors.sampler import SamplerMonitor

MONITORS = (
    ReferenceMonitor,
    RewardCallMonitor,
    RolloutMonitor,
    SamplerMonitor,
)
