"""A module hook that does not get in the way of compiling, copying or pickling the model."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from torch.compiler import is_compiling


class Hook:
    """With `bugs`, an exception is appended to it for the hook's owner to raise later, and the pass continues."""

    def __init__(self, function: Callable[..., Any], bugs: list[Exception] | None = None) -> None:
        self._function, self._bugs = function, bugs

    def __call__(self, *args: Any) -> Any:
        try:
            return None if is_compiling() else self._function(*args)
        except Exception as error:
            if self._bugs is None:
                raise
            self._bugs.append(error)
            return None

    def __reduce__(self) -> tuple[Any, ...]:
        # Logging at level 0 takes any arguments and does nothing, so a copy is inert and loads without trainguard.
        return functools.partial, (logging.getLogger("trainguard").log, logging.NOTSET)
