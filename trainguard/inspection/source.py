"""Places in the user's code, as `file:line`."""

import functools
import inspect
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from traceback import walk_stack, walk_tb
from types import FrameType, TracebackType
from typing import Any

import torch
from torch import nn

from trainguard.inspection.installed import INSTALLED, innermost
from trainguard.render.text import describe as describe

_PLUMBING = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}", "<frozen")


def place(filename: str, line: int) -> str:
    path = Path(filename)
    return f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}:{line}"


def caller() -> str | None:
    """The nearest line on the stack outside torch and trainguard."""
    lines = ((frame.f_code.co_filename, line) for frame, line in walk_stack(inspect.currentframe()))
    return next((place(filename, line) for filename, line in lines if not filename.startswith(_PLUMBING)), None)


def running_modules() -> Iterator[nn.Module]:
    """The modules whose forward pass is under way, innermost first."""
    for frame, _ in walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "_call_impl" and isinstance(module := frame.f_locals.get("self"), nn.Module):
            yield module


def outside_torch(entry: TracebackType | None) -> Iterator[TracebackType]:
    """The entries of a traceback outside torch and trainguard, innermost last."""
    while entry is not None:
        if not entry.tb_frame.f_code.co_filename.startswith(_PLUMBING):
            yield entry
        entry = entry.tb_next


def raised_at(error: BaseException, *, prefer_own: bool = False) -> str | None:
    """The innermost line of the traceback outside torch. `prefer_own` looks outside installed packages first."""
    return innermost_line(walk_tb(error.__traceback__), prefer_own=prefer_own)


def innermost_line(stack: Iterable[tuple[FrameType, int]], *, prefer_own: bool) -> str | None:
    found = innermost(stack, _PLUMBING, prefer_own=prefer_own)
    return found and place(*found)


def defined_at(function: Any) -> str | None:
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return None if code is None else place(code.co_filename, code.co_firstlineno)


def names_in(function: Any) -> tuple[str, ...]:
    """The attributes and globals that its code reads."""
    return getattr(getattr(inspect.unwrap(function), "__code__", None), "co_names", ())


def causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def is_installed(location: str | None) -> bool:
    """Whether a place is in an installed package, where the user cannot correct it."""
    return location is not None and str(Path(location).absolute()).startswith(INSTALLED)
