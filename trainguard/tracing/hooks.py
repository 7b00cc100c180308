"""A module hook that does not get in the way of compiling, copying or pickling the model."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from torch.compiler import is_compiling


class Hook:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        return None if is_compiling() else self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        # Logging at level 0 takes any arguments and does nothing, so a copy is inert and loads without trainguard.
        return functools.partial, (logging.getLogger("trainguard").log, logging.NOTSET)
