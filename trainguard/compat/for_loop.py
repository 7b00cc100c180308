"""Detects whether a `for` loop was left by `break` or by an exception (CPython 3.11 to 3.14).

A generator sees no difference. It is closed when the loop releases it, and the loop's frame then still shows the
instruction at which that happened. The exception itself is hidden from the generator, but a trace function sees it as
soon as it reaches a handler or the calling frame.
"""

import dis
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

_NORMAL_EXITS = ("POP_TOP", "POP_ITER", "STORE_", "DELETE_", "RETURN_")
_MAX_EVENTS = 8


class ForLoop:
    """Create it in a generator, and query it there on `GeneratorExit`. If in doubt, it assumes a `break`."""

    def __init__(self) -> None:
        frame = _loop_frame(sys._getframe(1))
        self._place = (id(frame), frame.f_code) if _instruction(frame) == "FOR_ITER" else None
        self._uncaught, self._handled = getattr(sys, "last_value", None), id(sys.exception())

    def was_interrupted(self) -> bool:
        frame = _loop_frame(sys._getframe(1))
        if (id(frame), frame.f_code) == self._place:
            return not _instruction(frame).startswith(_NORMAL_EXITS)
        # A variable has kept the generator for longer, perhaps until an exception has ended the program.
        return getattr(sys, "last_value", None) is not self._uncaught

    def on_exception(self, callback: Callable[[BaseException], None]) -> None:
        """After `was_interrupted`, as the generator's last act. Calls back within a few lines, or never.

        It is never under a debugger or a coverage tool, and for an uncaught exception in a script's outermost frame.
        """
        frame = _loop_frame(sys._getframe(1))
        if (id(frame), frame.f_code) == self._place and sys.gettrace() is None:
            _Unwinding(frame, self._handled, callback)


class _Unwinding:
    """Traces a frame and its caller until the exception that is leaving the frame shows."""

    def __init__(self, frame: FrameType, handled: int, callback: Callable[[BaseException], None]) -> None:
        self._frames = [frame] if frame.f_back is None else [frame, frame.f_back]
        self._handled, self._callback, self._events = handled, callback, 0
        for each in self._frames:
            each.f_trace = self._on_event
        sys.settrace(lambda *_: None)

    def _on_event(self, frame: FrameType, event: str, details: Any) -> None:
        error = details[1] if event == "exception" else sys.exception()
        entry = details[2] if event == "exception" else getattr(error, "__traceback__", None)
        while entry is not None and entry.tb_frame is not self._frames[0]:
            entry = entry.tb_next
        self._events += 1
        is_found = entry is not None and id(error) != self._handled
        if is_found or self._events >= _MAX_EVENTS or (event == "return" and frame is self._frames[-1]):
            sys.settrace(None)
            while self._frames:
                self._frames.pop().f_trace = None
        if is_found and error is not None:
            # Until a handler is reached, Python 3.11 keeps the traceback apart from the exception.
            self._callback(error.with_traceback(details[2]) if event == "exception" else error)


def _loop_frame(frame: FrameType) -> FrameType:
    """The nearest caller that is not a generator. This skips wrappers such as a progress bar."""
    while frame.f_back is not None and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame


def _instruction(frame: FrameType) -> str:
    names = (dis.opname[code] for code in frame.f_code.co_code[max(frame.f_lasti, 0) :: -2])
    return next(name for name in names if name != "CACHE")
