"""Brings the end of a checked script forward, to before its writes are undone."""

import atexit
import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from trainguard.compat.patcher import Patcher
from trainguard.inspection.source import is_installed


@contextmanager
def ending_here() -> Iterator[None]:
    """The script's own `atexit` handlers run as this is left, and SIGTERM leaves it as Ctrl-C does."""
    with ExitStack() as handlers, Patcher() as patcher:

        def register(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
            source = sys._getframe(2).f_code.co_filename
            if is_installed(source) or source.startswith("<frozen"):
                return original(function, *args, **kwargs)
            handlers.callback(_run_quietly, function, args, kwargs)
            return function

        handlers.callback(_flush_logs)
        patcher.wrap(atexit, "register", register)
        if threading.current_thread() is threading.main_thread():
            handlers.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        yield


def _flush_logs() -> None:
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        for handler in getattr(logger, "handlers", ()):
            _run_quietly(handler.flush, (), {})


def _run_quietly(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    with suppress(Exception, SystemExit):  # It may need what training would have made.
        function(*args, **kwargs)
