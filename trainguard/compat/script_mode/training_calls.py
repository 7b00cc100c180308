"""The calls by which a checked script would start to train. This module imports no training library."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from trainguard.compat.patcher import Patcher


def wrap_train(patcher: Patcher, trainer_module: ModuleType, around: Callable[..., Any]) -> None:
    patcher.wrap(trainer_module.Trainer, "train", around)


def wrap_backward_passes(patcher: Patcher, torch: ModuleType, around: Callable[..., Any]) -> None:
    patcher.wrap(torch.autograd, "backward", around)
    patcher.wrap(torch.autograd, "grad", around)
