"""Tells a `for` loop that was left by `break` from one that was left by an exception (CPython 3.11 to 3.14).

A generator is told neither. It is closed as the loop lets go of it, and the loop's frame then still shows the
instruction at which that happened.
"""

import dis
import inspect
import sys
from types import FrameType

_LETS_GO = ("POP_TOP", "POP_ITER", "STORE_", "DELETE_", "RETURN_")


class ForLoop:
    """Create it inside a generator, and ask it there on `GeneratorExit`. In doubt, the loop was left on purpose."""

    def __init__(self) -> None:
        frame = _driver(sys._getframe(1))
        self._place = (id(frame), frame.f_code) if _instruction(frame) == "FOR_ITER" else None
        self._uncaught = getattr(sys, "last_value", None)

    def was_interrupted(self) -> bool:
        frame = _driver(sys._getframe(1))
        if (id(frame), frame.f_code) == self._place:
            return not _instruction(frame).startswith(_LETS_GO)
        # A variable has kept the generator for longer, perhaps until an exception has ended the program.
        return getattr(sys, "last_value", None) is not self._uncaught


def _driver(frame: FrameType) -> FrameType:
    """The nearest caller that is no generator, such as a progress bar's."""
    while frame.f_back is not None and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame


def _instruction(frame: FrameType) -> str:
    names = (dis.opname[code] for code in frame.f_code.co_code[max(frame.f_lasti, 0) :: -2])
    return next(name for name in names if name != "CACHE")
