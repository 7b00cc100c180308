"""Locations in the user's code, as `file:line`."""

import functools
import inspect
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from traceback import walk_stack, walk_tb
from types import FrameType, FunctionType, ModuleType, TracebackType
from typing import Any

import torch
from torch import nn

from trainguard.compat.generated_code import globals_of, package_of
from trainguard.compat.ownership import KERNEL_LIBRARIES, LIBRARIES, is_library_module, package_of_function
from trainguard.inspection.installed import INSTALLED
from trainguard.render.text import describe as describe

_INTERNAL_PATHS = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}", "<frozen")
_Line = tuple[FrameType, int]


def place(filename: str, line: int) -> str:
    path = Path(filename)
    return f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}:{line}"


def caller(*, past_kernels: bool = True) -> str | None:
    """The nearest line on the stack outside torch and trainguard, and outside a kernel that the user's code calls."""
    lines = _outside_internals(walk_stack(inspect.currentframe()))
    return _past_kernels(lines) if past_kernels else _place_of(next(lines, None))


def running_modules() -> Iterator[nn.Module]:
    """The modules whose forward pass is under way, innermost first."""
    for frame, _ in walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "_call_impl" and isinstance(module := frame.f_locals.get("self"), nn.Module):
            yield module


def outside_torch(entry: TracebackType | None) -> Iterator[TracebackType]:
    """The entries of a traceback outside torch and trainguard, innermost last."""
    while entry is not None:
        if not entry.tb_frame.f_code.co_filename.startswith(_INTERNAL_PATHS):
            yield entry
        entry = entry.tb_next


def raised_at(error: BaseException, *, prefer_user_code: bool = False) -> str | None:
    """The innermost line of the traceback outside torch. `prefer_user_code` looks outside installed packages first."""
    return innermost_line(walk_tb(error.__traceback__), prefer_user_code=prefer_user_code)


def innermost_line(stack: Iterable[_Line], *, prefer_user_code: bool) -> str | None:
    lines = list(_outside_internals(stack))[::-1]
    own = next((line for line in lines if prefer_user_code and _is_user_code(line[0])), None)
    return _place_of(own) or _past_kernels(iter(lines))


def _outside_internals(stack: Iterable[_Line]) -> Iterator[_Line]:
    return (line for line in stack if not line[0].f_code.co_filename.startswith(_INTERNAL_PATHS))


def _past_kernels(lines: Iterator[_Line]) -> str | None:
    """The first line. If that is in a kernel, a generated file or a hook, the user's line that called it."""
    if (first := next(lines, None)) is None or not _is_injected_code(first[0]):
        return _place_of(first)
    outside = next((line for line in lines if not _is_injected_code(line[0])), first)
    return _place_of(outside if _is_user_code(outside[0]) else first)


def _is_injected_code(frame: FrameType) -> bool:
    return package_of(globals_of(frame)) in KERNEL_LIBRARIES or frame.f_globals.get("__name__") == "accelerate.hooks"


def _is_user_code(frame: FrameType) -> bool:
    """A library may be in a checkout, on `PYTHONPATH`, in a cache, or made from a string."""
    return not frame.f_code.co_filename.startswith(INSTALLED) and package_of(globals_of(frame)) not in LIBRARIES


def _place_of(line: _Line | None) -> str | None:
    return None if line is None else place(line[0].f_code.co_filename, line[1])


def defined_at(function: Any) -> str | None:
    """Where the function is defined. For a library function that the user has wrapped, where the wrapper is."""
    while isinstance(function, functools.partial):
        function = function.func
    inner = inspect.unwrap(function)
    if package_of_function(inner) in LIBRARIES:
        inner = inspect.unwrap(function, stop=_is_user_function)
    function = inner
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return None if code is None else place(code.co_filename, code.co_firstlineno)


def _is_user_function(function: Any) -> bool:
    return isinstance(function, FunctionType) and not is_library_module(globals_of(function))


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
    """Whether a file or `file:line` belongs to an installed package or a library, which the user cannot edit."""
    if location is None:
        return False
    file = str(Path(re.sub(r":\d+$", "", location)).absolute())
    return file.startswith(INSTALLED) or _is_file_of_a_library(file)


@functools.cache
def _is_file_of_a_library(file: str) -> bool:
    modules = (vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType)
    files = ((each, each["__file__"]) for each in modules if isinstance(each.get("__file__"), str))
    return any(package_of(each) in LIBRARIES for each, own in files if str(Path(own).absolute()) == file)
