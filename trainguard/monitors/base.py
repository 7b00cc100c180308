"""The events of a run, as an observer hears them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from trainguard.facts.batch import Batch
    from trainguard.runtime.guard import Guard


@dataclass(frozen=True)
class Run:
    """The live objects of a run. A hand-written loop has no trainer, and in preflight there may be no optimizer."""

    accelerator: Any
    model: Any
    """As the loop calls it, with all its wrappers."""
    optimizer: Any | None
    trainer: Any | None


class Monitor:
    """Turns events into facts for `guard.feed`. One is made for each training run or preflight.

    Only the events that a subclass overrides are sent, and an exception in one turns the observer off. Findings are
    decided at the next vote, which follows `start`, `batch`, `before_update` (in a single process) and `end`.
    """

    facts: ClassVar[tuple[type, ...]] = ()
    """What it feeds. If no rule that is on judges any of these, it is not made."""

    def __init__(self, guard: Guard, run: Run) -> None:
        self.guard, self.run = guard, run
        self.setup()

    def setup(self) -> None:
        """Initialise attributes."""

    def preflight(self) -> None:
        """Preflight only: before the data is scanned. The model may have no weights."""

    def start(self) -> None:
        """Live only: training begins, and the model and optimizer are prepared."""

    def epoch(self) -> None:
        """Live only: an epoch begins."""

    def batch(self, inputs: Any, batch: Batch) -> None:
        """A training batch is admitted, live or in preflight. All batches of a step come before its first pass."""

    def forward(self, batch: Batch) -> None:
        """That batch is about to go through the model."""

    def loss(self, loss: Any) -> None:
        """Its loss, as it is handed to `backward`."""

    def after_backward(self) -> None:
        """Its gradients have been accumulated."""

    def before_update(self) -> None:
        """The gradients are clipped, and the optimizer has not stepped."""

    def after_update(self) -> None:
        """The optimizer has stepped, and the gradients are still there."""

    def saved(self) -> None:
        """A checkpoint has been written."""

    def data_end(self) -> None:
        """Every training row has been in a batch: a whole epoch has passed, or preflight has read them all."""

    def end(self) -> None:
        """Training has ended without an exception."""

    def close(self) -> None:
        """Always last. Remove hooks and patches here."""
