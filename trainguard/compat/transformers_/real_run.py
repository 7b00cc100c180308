"""What is known of the real run, for a trainer that was built only to be checked (transformers 4.57 to 5.27)."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedTokenizerBase, ProcessorMixin, trainer_utils

from trainguard.checks.run.facts.memory import Deployment


@dataclass(frozen=True)
class RealRun:
    output_dir: str
    """The real `output_dir`. The checked trainer's is a temporary folder."""
    saves_at_end: bool = False
    """The program is known to call `save_model` after training."""
    has_all_rows: bool = True
    steps: int | None = None
    """With all its processes, if their number is known."""
    deployment: Deployment | None = None
    given: Mapping[str, Any] = field(default_factory=dict)
    """Without a `deployment`: the arguments that a script has given, and that the check has changed."""
    resume: str | bool | None = None
    """The argument `resume_from_checkpoint` of `trainer.train`."""


def set_real_run(trainer: Any, run: RealRun) -> None:
    trainer._trainguard_real_run = run


def real_run(trainer: Any) -> RealRun:
    """If none was set, the trainer is the real one, and its arguments show what `train` will be given."""
    args = trainer.args
    return getattr(trainer, "_trainguard_real_run", None) or RealRun(
        args.output_dir, resume=args.resume_from_checkpoint
    )


def begin_training(trainer: Any) -> None:
    """Changes the model's configs as `train` first does, so it is only for a dry run.

    Transformers 5 saves an invalid generation config only while it is unmodified, and this modifies it.
    """
    processor = trainer.processing_class
    if isinstance(processor, PreTrainedTokenizerBase | ProcessorMixin) and hasattr(trainer.model, "config"):
        if hasattr(trainer_utils, "align_special_tokens"):
            trainer_utils.align_special_tokens(trainer.model, processor)
        else:  # Transformers 4.57.
            trainer._align_special_tokens()
