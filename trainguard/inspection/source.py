"""Places in the user's code, as `file:line`."""

import functools
import inspect
import os
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn

from trainguard.render.text import describe as describe

_PLUMBING = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}", "<frozen")
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def place(filename: str, line: int) -> str:
    path = Path(filename)
    return f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}:{line}"


def frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def calling_frame() -> FrameType | None:
    """The nearest frame outside torch and trainguard."""
    return next((frame for frame in frames() if not frame.f_code.co_filename.startswith(_PLUMBING)), None)


def caller() -> str | None:
    frame = calling_frame()
    return None if frame is None else place(frame.f_code.co_filename, frame.f_lineno)


def running_modules() -> Iterator[nn.Module]:
    """The modules whose forward pass is under way, innermost first."""
    for frame in frames():
        if frame.f_code.co_name == "_call_impl" and isinstance(module := frame.f_locals.get("self"), nn.Module):
            yield module


def raised_at(error: BaseException, *, prefer_own: bool = False) -> str | None:
    """The innermost line of the traceback outside torch. `prefer_own` looks outside installed packages first."""
    lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    lines = [line for line in lines if not line[0].startswith(_PLUMBING)]
    own = [line for line in lines if prefer_own and not line[0].startswith(_INSTALLED)]
    return place(*(own or lines)[-1]) if lines else None


def defined_at(function: Any) -> str | None:
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return None if code is None else place(code.co_filename, code.co_firstlineno)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def is_installed(location: str | None) -> bool:
    """Whether a place is in an installed package, where the user cannot correct it."""
    return location is not None and str(Path(location).absolute()).startswith(_INSTALLED)
