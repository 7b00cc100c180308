"""The keys of `trl sft`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainguard.preflight.config_files.read import Config
from trainguard.preflight.dialects import Job, trl_recipe
from trainguard.preflight.intake import Intake

NAME = "trl-sft"


def schemas(config: Config) -> tuple[type, ...]:
    return trl_recipe.schemas(config, "SFT")


def build(
    config: Config,
    *,
    scratch: Path | None = None,
    collator: Callable[..., Any] | None = None,
    intake: Intake | None = None,
    weights: bool = False,
) -> Job:
    """With a `scratch` folder the job is for checking: it writes only there, and has no weights unless asked."""
    return trl_recipe.build(config, "SFT", scratch, collator, intake, weights=weights)
