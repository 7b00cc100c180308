"""Finds the library behind a compiled kernel. Uses private parts of torch.ops, as of 2.6 to 2.13."""

import ctypes
import functools
import mmap
import os
import re
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import BuiltinFunctionType
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket

_TORCH = f"{Path(torch.__file__).resolve().parent}{os.sep}"
_LINKS = (b"libc10", b"libtorch", b"c10.dll")


def kernel_name(kernel: Any) -> str:
    while isinstance(kernel, functools.partial):
        kernel = kernel.func
    if isinstance(kernel, OpOverload | OpOverloadPacket):
        return str(kernel)
    return str(getattr(kernel, "__name__", type(kernel).__name__))


def library_of(kernel: Any) -> str | None:
    """The file of a kernel that was compiled against torch, and is no part of torch."""
    while isinstance(kernel, functools.partial):
        kernel = kernel.func
    if isinstance(kernel, OpOverload | OpOverloadPacket):
        return _operator_library(kernel.overloadpacket if isinstance(kernel, OpOverload) else kernel)
    if hasattr(kernel, "__code__") or isinstance(kernel, type):
        return None
    path = _file_of_code(kernel) if isinstance(kernel, BuiltinFunctionType) else None
    path = path or getattr(sys.modules.get(getattr(kernel, "__module__", None) or ""), "__file__", None)
    return path if path and path.endswith((*EXTENSION_SUFFIXES, ".dylib")) and _is_extension(path) else None


def parameter_names(kernel: Any) -> list[str]:
    """From the operator's schema, or the signature that pybind11 and CPython put in a docstring."""
    if isinstance(kernel, OpOverloadPacket) and len(overloads := kernel.overloads()) == 1:
        kernel = getattr(kernel, overloads[0])
    if isinstance(kernel, OpOverload):
        return [argument.name for argument in kernel._schema.arguments]
    line = getattr(kernel, "__text_signature__", None) or (getattr(kernel, "__doc__", None) or "").partition("\n")[0]
    if not (match := re.match(r"\w*\((.*)\)", line)):
        return []
    names = re.findall(r"(?:^|, )(\w+)(?=[:=,]|$)", re.sub(r"\[.*?\]", "", match[1]))
    return [] if "arg0" in names else names


def _operator_library(packet: OpOverloadPacket) -> str | None:
    namespace, name = packet._qualified_op_name.split("::")
    if namespace in ("aten", "prims", "c10d"):
        return None
    files = (vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__"))
    imported = [path for path in files if isinstance(path, str) and path.endswith(tuple(EXTENSION_SUFFIXES))]
    candidates = (*sorted(torch.ops.loaded_libraries), *reversed(imported))
    return next((path for path in candidates if _is_extension(path, namespace.encode(), name.encode())), None)


def _is_extension(path: str, *words: bytes) -> bool:
    if str(Path(path).resolve()).startswith(_TORCH):
        return False
    try:
        with Path(path).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return any(content.find(link) >= 0 for link in _LINKS) and all(content.find(word) >= 0 for word in words)
    except (OSError, ValueError):
        return False


def _file_of_code(function: BuiltinFunctionType) -> str | None:
    """Asks the loader, since a module that was built just in time is not in `sys.modules`."""
    if os.name != "posix":
        return None
    address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(("PyCFunction_GetFunction", ctypes.pythonapi))
    info = (ctypes.c_char_p * 4)()  # Dl_info, whose first field is the file's name.
    found = ctypes.CDLL(None).dladdr(ctypes.c_void_p(address(function)), info)
    return os.fsdecode(info[0]) if found and info[0] else None
