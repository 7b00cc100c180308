"""Sends the counts of findings to the trackers that the run already uses."""

from collections import Counter
from typing import Any

from trainguard.compat.transformers_.trainer import tracker_callbacks
from trainguard.engine.log import logger
from trainguard.findings import SEVERITIES, Report


def send_counts(trainer: Any, report: Report) -> None:
    """They go to the trackers alone: `trainer.log` would add to the history that checkpoints keep."""
    tally = Counter(finding.severity for finding in report.findings)
    counts = {f"trainguard/{level}s": tally[level] for level in SEVERITIES}
    for tracker in tracker_callbacks(trainer):
        try:
            tracker.on_log(trainer.args, trainer.state, trainer.control, model=trainer.model, logs=dict(counts))
        except Exception as error:
            logger.debug("trainguard could not send its counts to %s: %r", type(tracker).__name__, error)
