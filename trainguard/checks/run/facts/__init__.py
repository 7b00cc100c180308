"""What a run saves, evaluates and resumes, and how it ends."""

from dataclasses import dataclass
from typing import Literal

SavePart = Literal[
    "folder", "config", "generation config", "adapter config", "weights", "tokenizer", "arguments", "scheduler", "state"
]


@dataclass(frozen=True)
class SaveFailure:
    part: SavePart
    error: str
    location: str
    scheduled: bool
    """The Trainer's own checkpoint code will run during training."""
    live: bool
    certain: bool = True
    """False where the code that failed is the user's own."""
    saved_at_end: bool = False
    """The program is known to save the model after training."""


@dataclass(frozen=True)
class DiskRoom:
    folder: str
    free: int
    checkpoint: int
    """Bytes of one checkpoint, estimated from below."""
    count: int
    """How many more checkpoints will be on the disk at one time."""
    live: bool


@dataclass(frozen=True)
class EvalFailure:
    split: str
    error: str
    fix: str | None = None
    location: str | None = None
    rows: tuple[int, ...] = ()
    rule: str | None = None
    """The rule that would name the fault when the evaluation came."""
    certain: bool = False
    """It follows from stored rows and the libraries' code, which will be the same when the evaluation comes."""


@dataclass(frozen=True)
class BestMetric:
    """The metric that is looked up after each evaluation, and what the evaluation can report."""

    name: str
    labelled: dict[str, bool | None]
    """For each metric prefix, whether its batches yield a loss and labels; None if that is not known."""
    label_names: tuple[str, ...]
    computes_metrics: bool
    trainer_adds_metrics: bool


@dataclass(frozen=True)
class ScriptMetrics:
    """The metric that a config asks for after each evaluation, and those that its script computes."""

    name: str
    where: str
    script: str
    computed: tuple[str, ...] | None
    """None if they are not known."""
    switch: str | None = None
    """The setting without which the script computes none of them, if the config lacks it."""


@dataclass(frozen=True)
class Checkpoint:
    folder: str
    trained: int
    missing: tuple[str, ...]
    empty: tuple[str, ...]
    damage: str | None
    custom: str | None
    """Where the user's own code takes part in saving."""
    has_shards: bool
    """The folder also holds a distributed checkpoint, from which the weights can be recovered."""


@dataclass(frozen=True)
class SavedCheckpoint:
    """A checkpoint that `verify` was given."""

    folder: str
    faults: tuple[str, ...]
    """Of the files besides the weights."""
    certain: bool
    """False if only its name makes it a checkpoint."""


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


@dataclass(frozen=True)
class Ending:
    step: int
    planned: int
    stop_asked: bool
    empty_epoch: bool


@dataclass(frozen=True)
class LoopEnding:
    """Where a hand-written loop has left a schedule that it steps with each update."""

    position: int
    length: int
    evaluated: bool
    """An evaluation may have been the reason to stop."""


@dataclass(frozen=True)
class MetricsFailure:
    """What `compute_metrics` did on a few batches."""

    error: str
    cause: str | None
    """`ignore index` or `tuple`, if it runs once that is taken out of its input."""
    location: str | None


@dataclass(frozen=True)
class MetricsReturned:
    names: tuple[str, ...]
    wanted: str | None
    location: str | None


@dataclass(frozen=True)
class KeptOutputs:
    """The bytes that an evaluation gathers for `compute_metrics`, and those that there are for them."""

    size: int
    memory: int
    on_device: bool = False
    """Otherwise they are in the host's memory."""
    is_joined: bool = False
    """Each batch is joined to a copy of all before it, so that they take twice their size."""


@dataclass(frozen=True)
class GenerationLength:
    default: int | None
    """The limit, if nobody has given one."""
    targets: tuple[int, ...]


@dataclass(frozen=True)
class MetricChoice:
    name: str
    greater: bool
    history: tuple[tuple[float, float], ...]
    """The loss and the metric of each evaluation so far."""


@dataclass(frozen=True)
class Resumability:
    """What stands in the way of resuming from a checkpoint."""

    folder: str
    adapter_in_plain_model: bool
    renamed: tuple[str, ...]
    refused: dict[str, tuple[str, ...]]
    """By file, the classes that will not be unpickled."""
    misshapen: tuple[str, ...] = ()
    """Tensors that the checkpoint has in another size than the model."""
    planned: bool = False
    """The job that is being checked resumes from it."""
    faults: tuple[str, ...] = ()
    """The files of FSDP or DeepSpeed that are missing or cut off."""


@dataclass(frozen=True)
class UnusableCheckpoint:
    """The checkpoint that a job asks to resume is not there, or is not whole."""

    asked: str | bool
    output_dir: str
    folder: str | None
    """None if there is none."""
    faults: tuple[str, ...]
    whole: str | None
    """The last checkpoint that could be resumed in its place."""
    certain: bool = True
    """False if there is no such folder, and the trainer has a `train` of its own, which may know what is meant."""


@dataclass(frozen=True)
class Restart:
    """A run begins at step 0 with the weights of an unfinished one of the same length."""

    folder: str
    step: int
    planned: int


@dataclass(frozen=True)
class UnseenLabelColumn:
    """Evaluation batches have labels, under a name at which Trainer does not look."""

    column: str
    label_names: tuple[str, ...]
