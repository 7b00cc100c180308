"""Distinguishes the user's code from installed packages. Imports no training library."""

import os
import sysconfig
from collections.abc import Iterable
from types import FrameType

INSTALLED = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})


def innermost(
    stack: Iterable[tuple[FrameType, int]], outside: tuple[str, ...], *, prefer_user_code: bool
) -> tuple[str, int] | None:
    """The last file and line outside those folders. `prefer_user_code` looks outside installed packages first."""
    lines = [(name, line) for frame, line in stack if not (name := frame.f_code.co_filename).startswith(outside)]
    own = [line for line in lines if prefer_user_code and not line[0].startswith(INSTALLED)]
    return (own or lines)[-1] if lines else None
