"""Reads the variables of the program's running functions (CPython 3.11 to 3.14)."""

import inspect
import sys
from types import FrameType
from typing import Any

_OWN_REFERENCES = 3
"""The frame's, the variable's and the argument's."""


def local_variables(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, `f_locals` refills the dict that `locals()` returns, and the frame keeps that dict.

    So a function that calls `locals()` is not read, and the dict is emptied, or a later `del` would free nothing.
    """
    code = frame.f_code
    if sys.version_info >= (3, 13) or not code.co_flags & inspect.CO_OPTIMIZED:
        return dict(frame.f_locals)
    if "locals" in code.co_names:
        return {}
    found = dict(kept := frame.f_locals)
    # A debugger writes the dict back into the variables.
    if sys.getrefcount(kept) <= _OWN_REFERENCES and sys.gettrace() is None:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            kept.pop(name, None)
    return found
