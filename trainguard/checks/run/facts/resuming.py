"""Facts about resuming from a checkpoint."""

from dataclasses import dataclass

from trainguard.checks.run.facts.continuing import CustomCode


@dataclass(frozen=True)
class StepSize:
    batch: int
    accumulation: int
    processes: int

    @property
    def rows(self) -> int:
        return self.batch * self.accumulation * self.processes


@dataclass(frozen=True)
class Resume:
    folder: str
    step: int
    optimizer_restored: bool
    unloaded: tuple[str, ...]
    saved: StepSize | None
    now: StepSize
    skips_data: bool
    is_empty: bool = False
    """Whether the checkpoint's weight files hold no tensor."""
    custom: CustomCode | None = None
    """The user's code that takes part in saving and loading the weights."""


@dataclass(frozen=True)
class Restart:
    """A run begins at step 0 with the weights of an unfinished one of the same length."""

    folder: str
    step: int
    planned: int


@dataclass(frozen=True)
class Resumability:
    """What prevents resuming from a checkpoint."""

    folder: str
    adapter_in_plain_model: bool
    renamed: tuple[str, ...]
    refused: dict[str, tuple[str, ...]]
    """By file, the classes that will not be unpickled."""
    misshapen: tuple[str, ...] = ()
    """Tensors whose size in the checkpoint differs from that in the model."""
    planned: bool = False
    """The job that is being checked resumes from it."""
    faults: tuple[str, ...] = ()
    """The files of FSDP or DeepSpeed that are missing or truncated."""
    state_dict_at: str | None = None
    """Where a `state_dict` is defined that lacks the names by which PEFT would load the adapter."""


@dataclass(frozen=True)
class UnusableCheckpoint:
    """The checkpoint that a job asks to resume is missing or incomplete."""

    asked: str | bool
    output_dir: str
    folder: str | None
    """None if there is none."""
    faults: tuple[str, ...]
    whole: str | None
    """The last checkpoint that could be resumed in its place."""
    certain: bool = True
    """False if there is no such folder, but the trainer has a custom `train`, which may resolve the name."""
