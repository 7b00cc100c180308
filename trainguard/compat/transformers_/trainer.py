"""Getting into a Trainer. Needed while callbacks are given neither the Trainer nor the batch (transformers 5.27)."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from transformers import Trainer

TRAINING_LOOP = "_inner_training_loop"
_LIBRARIES = ("transformers.", "trl.")


def calling_trainer(callback: object) -> Any | None:
    """The Trainer that is sending an event to this callback."""
    frame = inspect.currentframe()
    while frame is not None:
        owner = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        if isinstance(owner, Trainer) and has_callback(owner, callback):
            return owner
        frame = frame.f_back
    return None


def has_callback(trainer: Any, callback: object) -> bool:
    return any(known is callback for known in getattr(getattr(trainer, "callback_handler", None), "callbacks", ()))


def own_loss_code(trainer: Any) -> Callable[..., Any] | None:
    """The user's own code between the batch and the loss, if there is any."""
    for name in ("compute_loss", "training_step", "prediction_step", "_prepare_inputs"):
        method = inspect.unwrap(getattr(trainer, name))
        if not str(getattr(method, "__module__", "")).startswith(_LIBRARIES):
            return method
    return getattr(trainer, "compute_loss_func", None)


def has_trl_loss(trainer: Any) -> bool:
    return str(type(trainer).compute_loss.__module__).startswith("trl.")


def tracker_callbacks(trainer: Any) -> list[Any]:
    """The callbacks that `report_to` stands for, and their subclasses."""
    return [
        callback
        for callback in trainer.callback_handler.callbacks
        if any(kind.__module__.startswith("transformers.integrations") for kind in type(callback).__mro__)
    ]


class Patches:
    """Wrappers around methods of instances, which covers subclasses, and the means to remove them."""

    def __init__(self) -> None:
        self._applied: list[tuple[object, str, Any, Any]] = []

    def wrap(self, owner: object, name: str, around: Callable[..., Any]) -> bool:
        """Route `owner.name(...)` through `around(original, ...)`. False if there is no such method."""
        original = getattr(owner, name, None)
        if original is None:
            return False
        wrapper = functools.update_wrapper(functools.partial(around, original), original)
        self._applied.append((owner, name, vars(owner).get(name), wrapper))
        setattr(owner, name, wrapper)
        return True

    def undo(self) -> None:
        while self._applied:
            owner, name, previous, wrapper = self._applied.pop()
            if vars(owner).get(name) is not wrapper:
                continue  # Someone has wrapped it since, and still calls ours.
            if previous is None:
                delattr(owner, name)
            else:
                setattr(owner, name, previous)
