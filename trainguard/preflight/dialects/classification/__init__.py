"""The keys of Transformers' `run_glue.py` and `run_classification.py`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainguard.preflight.config_files.read import Config
from trainguard.preflight.dialects import Job
from trainguard.preflight.dialects.classification.keys import ClassificationKeys
from trainguard.preflight.intake import Intake

NAME = "classification"


def schemas(config: Config) -> tuple[type, ...]:
    from transformers import TrainingArguments

    return ClassificationKeys, TrainingArguments


def build(
    config: Config,
    *,
    scratch: Path | None = None,
    collator: Callable[..., Any] | None = None,
    intake: Intake | None = None,
    weights: bool = False,
) -> Job:
    """With a `scratch` folder the job is for checking: it writes only there, and has no weights unless asked."""
    from trainguard.preflight.dialects.classification.job import build_job  # Imports torch.

    return build_job(config, scratch, collator, intake or Intake(), weights=weights or scratch is None)
