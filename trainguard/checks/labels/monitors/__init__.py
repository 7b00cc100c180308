"""Monitors turn the events of a run into facts. They are called in this order."""

from trainguard.checks.labels.monitors.answers import AnswerMonitor
from trainguard.checks.labels.monitors.classes import ClassMonitor
from trainguard.checks.labels.monitors.data_supply import PreferenceMonitor, RemovedColumnMonitor, WorkerMonitor
from trainguard.checks.labels.monitors.input_signal import InputSignalMonitor
from trainguard.checks.labels.monitors.model_calls import ModelCallMonitor
from trainguard.checks.labels.monitors.supervision import CutRowsMonitor, SupervisionMonitor

MONITORS = (
    AnswerMonitor,
    ClassMonitor,
    CutRowsMonitor,
    InputSignalMonitor,
    ModelCallMonitor,
    PreferenceMonitor,
    RemovedColumnMonitor,
    SupervisionMonitor,
    WorkerMonitor,
)
