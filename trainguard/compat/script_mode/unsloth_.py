"""Keeps a checked script from importing Unsloth, which runs kernels on a GPU as it loads (Unsloth 2026.10)."""

import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any


class UnslothNeedsDeviceError(ImportError):
    """A script for which Unsloth is optional catches it, and is then checked without Unsloth."""

    TEXT = (
        "a script that uses Unsloth cannot be checked with `trainguard check`, as Unsloth needs a GPU and loads the "
        "weights itself. Start it with `trainguard run`, which checks its batches from the first step, or call "
        "`trainguard.check(trainer)` in it before `trainer.train()`"
    )


class _Refusal(importlib.abc.Loader):
    """Finding the package still succeeds, as a library may only test whether it is installed."""

    def __init__(self, switched_off: list[str]) -> None:
        self._switched_off = switched_off

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name) if name in ("unsloth", "unsloth_zoo") else None
        if spec is None or spec.loader is None:  # A folder of that name, such as a script's output, is no package.
            return None
        spec.loader = self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        self._switched_off.append("Unsloth")
        raise UnslothNeedsDeviceError(UnslothNeedsDeviceError.TEXT)


def refuse_unsloth(switched_off: list[str]) -> None:
    """For the rest of the process."""
    sys.meta_path.insert(0, _Refusal(switched_off))
