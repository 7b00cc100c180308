"""Detects whether a `for` loop was left by `break` or by an exception (CPython 3.11 to 3.14).

A generator sees no difference. It is closed when the loop releases it, and the loop's frame then still shows the
instruction at which that happened.
"""

import dis
import inspect
import sys
from types import FrameType

_NORMAL_EXITS = ("POP_TOP", "POP_ITER", "STORE_", "DELETE_", "RETURN_")


class ForLoop:
    """Create it in a generator, and query it there on `GeneratorExit`. If in doubt, it assumes a `break`."""

    def __init__(self) -> None:
        frame = _loop_frame(sys._getframe(1))
        self._place = (id(frame), frame.f_code) if _instruction(frame) == "FOR_ITER" else None
        self._uncaught = getattr(sys, "last_value", None)

    def was_interrupted(self) -> bool:
        frame = _loop_frame(sys._getframe(1))
        if (id(frame), frame.f_code) == self._place:
            return not _instruction(frame).startswith(_NORMAL_EXITS)
        # A variable has kept the generator for longer, perhaps until an exception has ended the program.
        return getattr(sys, "last_value", None) is not self._uncaught


def _loop_frame(frame: FrameType) -> FrameType:
    """The nearest caller that is not a generator. This skips wrappers such as a progress bar."""
    while frame.f_back is not None and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame


def _instruction(frame: FrameType) -> str:
    names = (dis.opname[code] for code in frame.f_code.co_code[max(frame.f_lasti, 0) :: -2])
    return next(name for name in names if name != "CACHE")
