"""The keys of Transformers' `run_clm.py` and `run_mlm.py`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainguard.preflight.config_files.read import Config
from trainguard.preflight.dialects import Job
from trainguard.preflight.dialects.language_modeling.keys import Keys, read_keys
from trainguard.preflight.intake import Intake

NAME = "language-modeling"


def schemas(config: Config) -> tuple[type, ...]:
    """The dataclasses whose fields are this dialect's keys."""
    import transformers

    return Keys, transformers.TrainingArguments


def build(
    config: Config,
    *,
    scratch: Path | None = None,
    collator: Callable[..., Any] | None = None,
    intake: Intake | None = None,
    weights: bool = False,
) -> Job:
    """With a `scratch` folder the job is for checking: it writes only there, and has no `weights` unless asked."""
    keys = read_keys(config)
    # Imported late, so that a mistake in the keys is reported without waiting for torch.
    from trainguard.preflight.dialects.language_modeling.job import build_job

    return build_job(config, keys, scratch, collator, intake, weights=weights or scratch is None)
