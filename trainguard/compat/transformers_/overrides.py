"""Whose code a Trainer runs. Needed while it offers no dry run of saving or evaluating (transformers 5.27)."""

import inspect
from typing import Any

_LIBRARIES = ("transformers.", "trl.", "peft.", "torch.", "trainguard.")


def override(owner: Any, *names: str, stock: tuple[str, ...] = _LIBRARIES) -> Any | None:
    """The first of these methods that is defined outside the `stock` packages."""
    for name in names:
        method = getattr(owner, name, None)
        if method is not None and not str(getattr(inspect.unwrap(method), "__module__", "")).startswith(stock):
            return method
    return None


def own_callback(trainer: Any, *events: str) -> Any | None:
    """The first handler of these events that the user wrote."""
    return next(filter(None, (override(callback, *events) for callback in trainer.callback_handler.callbacks)), None)
