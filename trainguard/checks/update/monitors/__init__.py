"""Monitors turn the events of a run into facts. They are called in this order."""

from trainguard.checks.update.monitors.accumulation import AccumulationMonitor
from trainguard.checks.update.monitors.adapters import AdapterMonitor
from trainguard.checks.update.monitors.added_tokens import AddedTokenMonitor
from trainguard.checks.update.monitors.gradient_use import GradientUseMonitor
from trainguard.checks.update.monitors.loaded_weights import LoadedAdapterMonitor, LoadedWeightMonitor
from trainguard.checks.update.monitors.loss_graph import LossGraphMonitor
from trainguard.checks.update.monitors.modes import ModeMonitor
from trainguard.checks.update.monitors.opening import OpeningMonitor
from trainguard.checks.update.monitors.schedule import ScheduleMonitor
from trainguard.checks.update.monitors.schedule_pace import SchedulePaceMonitor
from trainguard.checks.update.monitors.step import StepMonitor
from trainguard.checks.update.monitors.trainable import TrainableMonitor
from trainguard.checks.update.monitors.whole_run import WholeRunMonitor

MONITORS = (
    AccumulationMonitor,
    AdapterMonitor,
    AddedTokenMonitor,
    GradientUseMonitor,
    LoadedAdapterMonitor,
    LoadedWeightMonitor,
    LossGraphMonitor,
    ModeMonitor,
    OpeningMonitor,
    ScheduleMonitor,
    SchedulePaceMonitor,
    StepMonitor,
    TrainableMonitor,
    WholeRunMonitor,  # After `StepMonitor`, so that the last losses have been judged.
)
