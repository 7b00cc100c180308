"""The keys of Transformers' `run_summarization.py` and `run_translation.py`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainguard.preflight.config_files.read import Config
from trainguard.preflight.dialects import Job
from trainguard.preflight.dialects.seq2seq.keys import Seq2SeqKeys
from trainguard.preflight.intake import Intake

NAME = "seq2seq"


def schemas(config: Config) -> tuple[type, ...]:
    from transformers import Seq2SeqTrainingArguments

    return Seq2SeqKeys, Seq2SeqTrainingArguments


def build(
    config: Config,
    *,
    scratch: Path | None = None,
    collator: Callable[..., Any] | None = None,
    intake: Intake | None = None,
    weights: bool = False,
) -> Job:
    """With a `scratch` folder the job is for checking: it writes only there, and has no weights unless asked."""
    from trainguard.preflight.dialects.seq2seq.job import build_job  # Imports torch.

    return build_job(config, scratch, collator, intake or Intake(), weights=weights or scratch is None)
