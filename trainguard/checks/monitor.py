"""A monitor watches a run for the facts of one topic."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Final, NamedTuple

from trainguard.compat.patcher import Patcher
from trainguard.core.facts.batch import Batch
from trainguard.core.findings import TrainGuardError
from trainguard.core.rule import DONE as DONE
from trainguard.distributed.consistency import ConsistencyVote
from trainguard.distributed.sync import RankSync
from trainguard.engine.reporter import Reporter
from trainguard.inspection.setup import TrainingObjects
from trainguard.probes.model_dry_run import ModelDryRun
from trainguard.tracing.bounds import IndexBounds

WAKE: Final = object()
"""`sample` returns this to have the monitor's `forward`, `loss` and `before_update` called again after their `DONE`."""


UsualStep = tuple[int, float, float, tuple[int, ...], float]
"""A step's number, loss, gradient norm, rows and learning rate. The loss and norm are finite, and the rate is not 0."""


@dataclass
class Run(TrainingObjects):
    bounds: IndexBounds
    dry_run: ModelDryRun
    sync: RankSync
    """For the few monitors that stop a run in the middle of a step."""
    consistency: ConsistencyVote | None = None
    traceable: bool = False
    """Whether the real pass can be hooked. It cannot in preflight, when compiled, or under `nn.DataParallel`."""
    readings: dict[type, Any] = field(default_factory=dict)
    """What each monitor's `read_weights` has returned before a check forked."""
    evaluation_fails: bool = False
    """Whether the dry run of the first evaluation has failed, so that `compute_metrics` would not be reached."""
    interrupted: bool = False
    """Whether an exception has ended a hand-written loop's latest pass over its loader."""
    updates: int = 0
    """How many optimizer steps a hand-written loop has made."""
    saved_last_weights: bool = False
    """At such a loop's end: whether the one model that it has saved is known to be that of its last update."""
    on_gradient_norm: Callable[[Any], bool] | None = None
    """Gets the norm before clipping scales the gradients. It returns True for a step that will go to `catch_up`."""


class ModelCall(NamedTuple):
    inputs: Any
    """The batch."""
    arguments: dict[str, Any]
    """By the names of `forward`'s parameters."""
    output: Any
    place: str | None = None
    """The `file:line` of the call, if it is no longer on the stack."""


@dataclass(eq=False)
class Evaluation:
    """One pass over batches that are not trained on."""

    name: str = "eval"
    """A Trainer's `metric_key_prefix`."""
    predicts: bool = False
    """Whether it is `Trainer.predict`, whose labels may be placeholders."""
    on_all_ranks: bool | None = None
    """Whether every rank takes part. None if that is unknown."""
    model: Any = None
    """From its first batch on: the model that a Trainer's `prediction_step` is given."""
    completed: bool = False
    """At its end: whether it ended without an exception."""
    metrics: Mapping[str, Any] = field(default_factory=dict)
    """At its end: what a Trainer's evaluation loop has returned, with the prefix."""

    @property
    def is_held_out(self) -> bool:
        """A script may evaluate on its training set as well."""
        return not self.predicts and "train" not in self.name.lower().split("_")


class Monitor:
    """One is made for each training run or preflight. Only the hooks that a subclass overrides are called.

    Monitors are called in the order of `checks.FAMILIES`, and within a family in that of its `MONITORS`.
    An exception in a hook turns the monitor off. Findings are decided at the next vote, which follows `start`,
    `batch`, `before_update` (in a single process) and `end`.
    """

    facts: ClassVar[tuple[type, ...]] = ()
    """What it emits. If no rule that is on judges any of these, it is not made."""
    live_only: ClassVar[str] = ""
    """Why preflight cannot observe any of them, if it cannot."""
    live_only_facts: ClassVar[Mapping[type, str]] = {}
    """The same for single facts, where preflight can observe the others."""
    gathers: ClassVar[tuple[str, ...]] = ()
    """Its occasions for `sync.gather`. If it fails on one rank, the others do not wait for it there."""
    without_training: ClassVar[bool] = False
    """Whether one is also made for an `evaluate` or `predict` outside `train`. It gets only the `evaluation_` hooks."""

    def __init__(self, run: Run, reporter: Reporter) -> None:
        self.run, self.trainer, self.setup, self.live = run, run.trainer, reporter.setup, reporter.live
        self.reporter, self.emit, self.skip, self.wants = reporter, reporter.emit, reporter.skip, reporter.wants
        self.patcher = Patcher()
        self.prepare()

    def contained(self, around: Callable[..., Any]) -> Callable[..., Any]:
        """For `patcher.wrap`. Whatever `around` itself raises, the original is called once and its result returned."""

        def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            began, results = False, []

            def noting(*args: Any, **kwargs: Any) -> Any:
                nonlocal began
                began = True
                results.append(original(*args, **kwargs))
                return results[0]

            try:
                return around(noting, *args, **kwargs)
            except Exception as error:
                if (began and not results) or isinstance(error, TrainGuardError):
                    raise
                self.reporter.failed(error, *self.facts)
            return results[0] if began else original(*args, **kwargs)

        return call

    def prepare(self) -> None:
        """Initialise attributes."""

    def read_weights(self) -> Any:
        """For `reading`: all that preflight needs of the weights' values. It emits nothing and changes nothing."""

    @property
    def reading(self) -> Any:
        """A check reads before it forks, as its child cannot read an accelerator."""
        return self.run.readings[type(self)] if type(self) in self.run.readings else self.read_weights()

    def preflight(self) -> Any:
        """Preflight only: before the data is scanned. The model may have no weights."""

    def start(self) -> Any:
        """Live only: training begins, and the model and the optimizer are prepared."""

    def epoch(self) -> Any:
        """Live only: an epoch begins."""

    def batch(self, inputs: Any, batch: Batch) -> Any:
        """A training batch has been checked, live or in preflight. All batches of a step come before its first pass."""

    def sample(self, batch: Batch) -> Any:
        """For work that is too slow for every batch: see `MonitorSet.send_batch`. Its values may lack media."""

    def forward(self, batch: Batch) -> Any:
        """A batch is about to go through the model. `DONE` holds until the next epoch."""

    def loss(self, loss: Any, batch: Batch) -> Any:
        """Its loss, as it is handed to `backward`."""

    def called(self, call: ModelCall) -> Any:
        """A hand-written loop has called the model, for one of the first times in training or in evaluation."""

    def bare_backward(self) -> Any:
        """A hand-written loop calls the loss's own `backward`, past the accelerator. `loss` follows."""

    def after_backward(self) -> Any:
        """Its gradients have been accumulated."""

    def before_update(self) -> Any:
        """The gradients are clipped, the callbacks have seen them, and the optimizer has not stepped."""

    def after_update(self) -> Any:
        """The optimizer has stepped, and the gradients are still there."""

    def can_wait(self) -> int:
        """For how many usual steps `catch_up` may replace `loss` and `before_update`: see `runtime/usual_steps.py`."""
        return 0

    def catch_up(self, steps: list[UsualStep]) -> Any:
        """These steps have passed since the last call of any hook."""

    def clipped(self, loss: float, norm: float) -> Any:
        """The current step was a usual one until after its clipping, for which these were read. It follows `loss`."""

    def evaluation(self) -> Any:
        """A hand-written loop calls the model with a batch that it does not train on."""

    def evaluation_start(self, evaluation: Evaluation) -> Any:
        """Live only: a Trainer or a hand-written loop begins an evaluation, possibly on this rank only."""

    def evaluation_batch(self, batch: Batch) -> Any:
        """One of its batches has been checked, and is about to go through the model. `DONE` holds for this pass."""

    def evaluation_loss(self, loss: Any) -> Any:
        """A Trainer's `prediction_step` has returned this loss for it, which may be None."""

    def evaluation_end(self, evaluation: Evaluation) -> Any:
        """It is over. This follows each `evaluation_start`, also after an exception."""

    def saved(self) -> Any:
        """A checkpoint has been written."""

    def loop_saved(self) -> Any:
        """A hand-written loop saves its model, or a checkpoint to resume from. Only the main process is told."""

    def data_end(self, batches: int) -> Any:
        """Every training row has been in one of so many batches, as an epoch or the preflight is over."""

    def end(self) -> Any:
        """Training has ended without an exception."""

    def pause(self) -> Any:
        """A hand-written loop has left its loaders. Remove what should not outlast it; `epoch` tells of its return."""

    def report_read(self) -> Any:
        """The program reads a paused loop's report, possibly on this rank only. The loop may be over, or go on."""

    def close(self) -> Any:
        """Always last. Remove hooks here; `patcher` is undone afterwards."""
