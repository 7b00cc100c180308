"""Stops a custom training loop before its first update.

An optimizer step or a second backward pass counts as training, so a script that computes Fisher weights first is
stopped too.
"""

from collections.abc import Callable
from itertools import count
from typing import Any, NoReturn

from trainguard.compat.after_import import after_import
from trainguard.compat.patcher import Patcher
from trainguard.compat.script_mode.training_calls import wrap_backward_passes


def forbid_training(patcher: Patcher, stop: Callable[[], NoReturn]) -> None:
    """One backward pass may be a test of the model. A second means a loop, which may update without an optimizer."""
    passes = count()

    def backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return stop() if next(passes) else original(*args, **kwargs)

    def patch(torch: Any) -> None:
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        wrap_backward_passes(patcher, torch, backward)
        register_optimizer_step_pre_hook(lambda *_: stop() if patcher.is_on else None)

    after_import("torch", patch)
