"""Preflight of a config file: build its Trainer without weights, and check that."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainguard.findings import Finding, Report, record, skip
from trainguard.preflight.config_file import Config
from trainguard.preflight.dialects import language_modeling
from trainguard.preflight.errors import BadInput, EmptyData


def check_config(
    config: Config, *, collator: Callable[..., Any] | None = None, max_rows: int | None = None, **settings: Any
) -> Report:
    """Raises `BadInput` where no Trainer can be built."""
    with tempfile.TemporaryDirectory(prefix="trainguard-") as scratch:
        job = language_modeling.build(config, scratch=Path(scratch), collator=collator)
        from trainguard.preflight.trainer import check  # Imports torch, which bad input need not wait for.

        report = check(job.trainer, max_rows=max_rows, **settings)
    for reason in job.unread:
        skip(report, "config", reason)
    if job.neutralised:
        skip(report, "config", f"switched off for the check, as they need hardware: {', '.join(job.neutralised)}")
    return report


def report_for(problem: BadInput) -> Report:
    """An empty data set is a fault of the job. Any other bad input leaves the job unchecked."""
    report = Report()
    if isinstance(problem, EmptyData):
        split = "train" if problem.split == "train" else "eval"
        finding = Finding(
            "batch-build-failed", "error", problem.message, problem.fix, split=split, location=problem.where
        )
        record(report, finding)
    else:
        skip(report, problem.subject, str(problem), gap=True)
    return report
