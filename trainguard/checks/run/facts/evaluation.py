"""Facts about the first evaluation, its metrics, and the choice of the best checkpoint."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EvalFailure:
    split: str
    error: str
    fix: str | None = None
    location: str | None = None
    rows: tuple[int, ...] = ()
    rule: str | None = None
    """The rule that would report the fault during the evaluation."""
    certain: bool = False
    """It follows from stored rows and library code, which cannot change before the evaluation."""


@dataclass(frozen=True)
class UnseenLabelColumn:
    """Evaluation batches have labels, but under a name that is not in `label_names`."""

    column: str
    label_names: tuple[str, ...]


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
class MetricsFailure:
    """`compute_metrics` failed on a few batches."""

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
    """The bytes that an evaluation gathers for `compute_metrics`, and the memory that is available for them."""

    size: int
    memory: int
    on_device: bool = False
    """Otherwise they are in the host's memory."""
    is_joined: bool = False
    """Each batch is concatenated to a copy of all earlier ones, which doubles the memory."""


@dataclass(frozen=True)
class GenerationLength:
    default: int | None
    """The default limit. None if a length is set."""
    targets: tuple[int, ...]


@dataclass(frozen=True)
class MetricChoice:
    name: str
    greater: bool
    history: tuple[tuple[float, float], ...]
    """The loss and the metric of each evaluation so far."""
