"""Monitors turn the events of a run into facts. They are called in this order."""

from trainguard.checks.labels.monitors.answers import AnswerMonitor
from trainguard.checks.labels.monitors.classes import ClassMonitor
from trainguard.checks.labels.monitors.image_tokens import ImageTokenMonitor
from trainguard.checks.labels.monitors.input_signal import InputSignalMonitor
from trainguard.checks.labels.monitors.loader_workers import WorkerMonitor
from trainguard.checks.labels.monitors.model_calls import ModelCallMonitor
from trainguard.checks.labels.monitors.preference_pairs import PreferenceMonitor
from trainguard.checks.labels.monitors.removed_columns import RemovedColumnMonitor
from trainguard.checks.labels.monitors.sharded_rows import ShardedRowsMonitor
from trainguard.checks.labels.monitors.supervision import SupervisionMonitor

MONITORS = (
    AnswerMonitor,
    ClassMonitor,
    ShardedRowsMonitor,
    ImageTokenMonitor,
    InputSignalMonitor,
    ModelCallMonitor,
    PreferenceMonitor,
    RemovedColumnMonitor,
    SupervisionMonitor,
    WorkerMonitor,
)
