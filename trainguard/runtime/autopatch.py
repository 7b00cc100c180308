"""Guards every Trainer that a program builds, without importing Transformers before the program does.

Scripts set environment variables, and import libraries that patch Transformers, ahead of their own import of it.
"""

import functools
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MODULE = "transformers.trainer"


def guard_every_trainer(**settings: Any) -> None:
    if _MODULE in sys.modules:
        _patch(sys.modules[_MODULE], settings)
    else:
        sys.meta_path.insert(0, _AfterImport(settings))


class _AfterImport:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _MODULE or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            _patch(module, self._settings)

        spec.loader.exec_module = execute_and_patch
        return spec


def _patch(module: ModuleType, settings: dict[str, Any]) -> None:
    initialise = module.Trainer.__init__

    @functools.wraps(initialise)
    def initialise_guarded(trainer: Any, *args: Any, **kwargs: Any) -> None:
        from trainguard.runtime.callback import TrainGuardCallback, attach

        initialise(trainer, *args, **kwargs)
        if not any(isinstance(callback, TrainGuardCallback) for callback in trainer.callback_handler.callbacks):
            attach(trainer, **settings)

    module.Trainer.__init__ = initialise_guarded
