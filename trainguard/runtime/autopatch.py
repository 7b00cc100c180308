"""Guards every Trainer that a program builds, without importing Transformers before the program does."""

import functools
from types import ModuleType
from typing import Any

from trainguard.runtime.after_import import after_import


def guard_every_trainer(**settings: Any) -> None:
    after_import("transformers.trainer", lambda module: _patch(module, settings))


def _patch(module: ModuleType, settings: dict[str, Any]) -> None:
    initialise = module.Trainer.__init__

    @functools.wraps(initialise)
    def initialise_guarded(trainer: Any, *args: Any, **kwargs: Any) -> None:
        from trainguard.runtime.callback import TrainGuardCallback, attach

        initialise(trainer, *args, **kwargs)
        if not any(isinstance(callback, TrainGuardCallback) for callback in trainer.callback_handler.callbacks):
            attach(trainer, **settings)

    module.Trainer.__init__ = initialise_guarded
