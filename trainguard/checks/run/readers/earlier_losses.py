"""The training losses with which a resumed run had stopped."""

from math import isfinite
from pathlib import Path

from trainguard.checks.results.facts.outcome import ResumedLoss
from trainguard.compat.transformers_ import checkpoint_files
from trainguard.records.record import Record

_KEPT = 32


def earlier_losses(record: Record | None, folder: Path | None, name: str) -> ResumedLoss | None:
    """From the record, or else from the means that Trainer has logged. `after` is left empty."""
    history = record.history.losses if record and record.history else []
    points, means_of = [(step, loss) for step, loss, _ in history if loss is not None], 1
    if not points and folder is not None and len(points := checkpoint_files.logged_losses(folder)) > 1:
        means_of = max(points[-1][0] - points[-2][0], 1)
    if not (losses := [loss for _, loss in points if isfinite(loss)]):
        return None
    step = (folder and checkpoint_files.saved_step(folder)) or points[-1][0]
    return ResumedLoss(step, tuple(losses[-_KEPT:]), (), name, losses[0], means_of)
