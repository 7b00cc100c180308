"""Which GPUs a job will see, and how much memory each has. The command imports this before it imports torch."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from itertools import takewhile

GIB = 1 << 30
_VISIBLE = "CUDA_VISIBLE_DEVICES"


def of_this_machine() -> dict[str, float]:
    """In GiB, by the names that `CUDA_VISIBLE_DEVICES` takes. It does not start CUDA, as that breaks a later fork."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized() and (known := known_to_torch()):
        return known
    sizes = {str(index): size for index, size in enumerate(_query_nvidia_smi())}
    named = (name for name in _names(os.environ.get(_VISIBLE)) or () if not name.isdecimal())
    return sizes | {name: size for name in named for size in _query_nvidia_smi(f"--id={name}")}


def known_to_torch() -> dict[str, float]:
    """Like `of_this_machine`, but only for the visible GPUs. It initializes CUDA."""
    import torch

    with suppress(RuntimeError, AssertionError):
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        sizes = [torch.cuda.get_device_properties(index).total_memory / GIB for index in range(count)]
        names = _names(os.environ.get(_VISIBLE)) or map(str, range(count))
        return dict(zip(names, sizes, strict=False))
    return {}


def visible(machine: Mapping[str, float], given: float | None, variable: str | None = None) -> tuple[list[int], bool]:
    """The bytes of each GPU that the job sees, and whether their number is known.

    `given` is the GiB of each, by `--gpu-memory`. `variable` is the job's value of `CUDA_VISIBLE_DEVICES`.
    """
    names = _names(os.environ.get(_VISIBLE) if variable is None else variable)
    if names is None:
        names = [name for name in machine if name.isdecimal()]
    if given:
        return [int(given * GIB)] * max(len(names), 1), bool(names)
    return [int(machine[name] * GIB) for name in takewhile(machine.__contains__, names)], True


def _names(variable: str | None) -> list[str] | None:
    """CUDA reads up to the first entry that names no device."""
    if variable is None:
        return None
    entries = (entry.strip() for entry in variable.split(","))
    return list(takewhile(lambda entry: entry.isdecimal() or entry.startswith(("GPU-", "MIG-")), entries))


def _query_nvidia_smi(*options: str) -> list[float]:
    if program := shutil.which("nvidia-smi"):
        command = [program, "--query-gpu=memory.total", "--format=csv,noheader,nounits", *options]
        with suppress(OSError, ValueError, subprocess.SubprocessError):
            lines = subprocess.run(command, capture_output=True, check=True, timeout=10).stdout.splitlines()
            return [int(line) / 1024 for line in lines]
    return []
