"""Wraps the Trainer events that callbacks see too late or not at all (transformers 4.57 to 5.27)."""

from collections.abc import Callable
from typing import Any

from trainguard.compat.patcher import Patcher


def wrap_epoch_end(patcher: Patcher, trainer: Any, around: Callable[..., Any]) -> None:
    """`around(original, args, state, control)` runs before any callback can change `control`."""
    patcher.wrap(trainer.callback_handler, "on_epoch_end", around)


def wrap_evaluation_loop(patcher: Patcher, trainer: Any, around: Callable[..., Any]) -> None:
    patcher.wrap(trainer, "evaluation_loop", around)
