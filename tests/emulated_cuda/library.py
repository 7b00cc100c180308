"""Compiles and loads the C++ part. Python's hooks for a new device type cannot take the name "cuda"."""

import ctypes
import hashlib
import subprocess
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

MAX_DEVICES = 4
_SOURCES = Path(__file__).with_name("cpp")
_BUILDS = Path(__file__).resolve().parents[2] / "build" / "emulated_cuda"


class State(ctypes.Structure):
    """As in cpp/state.h."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("devices", "syncs", "warns", "started", "bad_fork", "asserted")),
        *((name, ctypes.c_int64 * MAX_DEVICES) for name in ("allocated", "peak", "capacity")),
    )


def _built() -> Path:
    sources = b"".join(path.read_bytes() for path in sorted(_SOURCES.iterdir()))
    built = _BUILDS / f"{hashlib.sha256(sources + torch.__version__.encode()).hexdigest()[:12]}.so"
    if built.exists():
        return built
    _BUILDS.mkdir(parents=True, exist_ok=True)
    with FileLock(_BUILDS / "lock"):
        if not built.exists():
            home, partial = Path(torch.__file__).parent, built.with_suffix(".partial")
            flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", f"-I{home}/include"]
            libraries = [f"-L{home}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", *flags, _SOURCES / "device.cpp", "-o", partial, *libraries], check=True)
            partial.rename(built)
    return built


generators: tuple[Any, ...] = tuple(torch.Generator() for _ in range(MAX_DEVICES))
native = ctypes.CDLL(str(_built()))
native.install.restype = ctypes.POINTER(State)
native.resize_storage.argtypes, native.resize_storage.restype = (ctypes.c_void_p, ctypes.c_size_t), ctypes.c_bool
state: State = native.install((ctypes.c_void_p * MAX_DEVICES)(*(each._cdata for each in generators))).contents
