"""Preflight of a built Trainer."""

from typing import Any

from trainguard.distributed.group import Ranks
from trainguard.engine.reporter import Reporter
from trainguard.engine.rule_set import RuleSet
from trainguard.findings import Report, set_ended
from trainguard.inspection.randomness import randomness_kept
from trainguard.monitors import Run
from trainguard.preflight.scan.splits import scan
from trainguard.probes.sandbox import attributes_kept
from trainguard.runtime.guard import Guard
from trainguard.runtime.trainer_parts import read_setup, rehearsal_for
from trainguard.settings import resolve


def check(trainer: Any, *, max_rows: int | None = None, **settings: Any) -> Report:
    """Check a Trainer's data, model and arguments without training.

    Takes the callback's settings. Raises for no finding, and leaves the trainer and the random state as they were.
    `max_rows` limits how many rows of each split are read.
    """
    return check_into(Report(), trainer, max_rows=max_rows, **settings)


def check_into(report: Report, trainer: Any, *, max_rows: int | None = None, **settings: Any) -> Report:
    """`check`, adding to what is already known about the job."""
    resolved = resolve(**settings)
    ledger = Reporter(report, Ranks(alone=True), raises=False, speaks=False)
    touched = (trainer, trainer.accelerator, trainer.data_collator, trainer.train_dataset)
    with randomness_kept(), attributes_kept(touched):
        guard = Guard(RuleSet(resolved, read_setup(trainer)), ledger, rehearsal_for(trainer), live=False)
        guard.feed(guard.judge.setup)
        try:
            guard.observers.attach(Run(trainer.accelerator, trainer.model, trainer.optimizer, trainer))
            guard.observers.send("preflight")
            scan(trainer, guard, max_rows)
        finally:
            guard.remove()
    set_ended(report)
    return report
