"""Monitors turn the events of a run into facts. They are called in this order."""

from trainguard.checks.update.monitors.accumulation import AccumulationMonitor
from trainguard.checks.update.monitors.adapters import AdapterMonitor
from trainguard.checks.update.monitors.added_tokens import AddedTokenMonitor
from trainguard.checks.update.monitors.displacement import DisplacementMonitor
from trainguard.checks.update.monitors.gradient_use import GradientUseMonitor
from trainguard.checks.update.monitors.learning_rate import LearningRateMonitor
from trainguard.checks.update.monitors.loaded_weights import LoadedAdapterMonitor, LoadedWeightMonitor
from trainguard.checks.update.monitors.loss_graph import LossGraphMonitor
from trainguard.checks.update.monitors.modes import ModeMonitor
from trainguard.checks.update.monitors.scheduler import SchedulerMonitor
from trainguard.checks.update.monitors.step.monitor import StepMonitor
from trainguard.checks.update.monitors.trainable import TrainableMonitor

MONITORS = (
    AccumulationMonitor,
    AdapterMonitor,
    AddedTokenMonitor,
    GradientUseMonitor,
    LoadedAdapterMonitor,
    LoadedWeightMonitor,
    LossGraphMonitor,
    ModeMonitor,
    LearningRateMonitor,
    SchedulerMonitor,
    DisplacementMonitor,  # Before `StepMonitor`: `nothing-learned` needs the displacement before the losses.
    StepMonitor,
    TrainableMonitor,
)
