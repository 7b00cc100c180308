"""A module hook that does not get in the way of compiling, copying or pickling the model."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch


class Hook:
    def __init__(self, function: Callable[..., Any] | None) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling() or self._function is None:
            return None
        return self._function(*args)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Hook":
        return Hook(None)

    def __reduce__(self) -> tuple[Any, ...]:
        # Logging at level 0 takes any arguments and does nothing, so the pickle loads without trainguard.
        return functools.partial, (logging.getLogger("trainguard").log, logging.NOTSET)
