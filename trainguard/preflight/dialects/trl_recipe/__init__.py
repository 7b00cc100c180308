"""What the `trl sft` and `trl dpo` dialects share. A `method` is "SFT" or "DPO"."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trainguard.preflight.config_files.read import Config
from trainguard.preflight.dialects import Job
from trainguard.preflight.errors import BadInput, as_bad_input
from trainguard.preflight.intake import Intake


@dataclass(frozen=True)
class ParserKeys:
    """What TRL's parser reads for itself."""

    env: dict[str, Any] | None = None


def schemas(config: Config, method: str) -> tuple[type, ...]:
    """The dataclasses that TRL's own parser fills, in its order."""
    if find_spec("trl") is None:
        message = "this is a TRL recipe, and TRL is not installed: pip install 'trainguard[trl]'"
        raise BadInput("config", message, str(config.path))
    with as_bad_input("config", "cannot import TRL (pip install --upgrade 'trainguard[trl]')", str(config.path)):
        import trl

        training = getattr(trl, f"{method}Config")
        return trl.ScriptArguments, training, trl.ModelConfig, trl.DatasetMixtureConfig, ParserKeys


def build(
    config: Config,
    method: str,
    scratch: Path | None,
    collator: Callable[..., Any] | None,
    intake: Intake | None,
    *,
    weights: bool,
) -> Job:
    classes = schemas(config, method)
    from trainguard.preflight.dialects.trl_recipe.job import build_job  # Imports TRL, which may be absent.

    return build_job(config, method, classes, scratch, collator, intake, weights=weights)
