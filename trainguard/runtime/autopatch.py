"""Guards every Trainer that a program builds, without importing Transformers before the program does."""

import functools
from types import ModuleType
from typing import Any

from trainguard.runtime.after_import import after_import


def guard_every_trainer(**settings: Any) -> list[str]:
    """Returns a list, to which the class name of each Trainer is added as it is built."""
    built: list[str] = []
    after_import("transformers.trainer", lambda module: _patch(module, settings, built))
    return built


def _patch(module: ModuleType, settings: dict[str, Any], built: list[str]) -> None:
    initialise = module.Trainer.__init__

    @functools.wraps(initialise)
    def initialise_guarded(trainer: Any, *args: Any, **kwargs: Any) -> None:
        from trainguard.runtime.callback import TrainGuardCallback, attach

        initialise(trainer, *args, **kwargs)
        built.append(type(trainer).__name__)
        if not any(isinstance(callback, TrainGuardCallback) for callback in trainer.callback_handler.callbacks):
            attach(trainer, **settings)

    module.Trainer.__init__ = initialise_guarded
