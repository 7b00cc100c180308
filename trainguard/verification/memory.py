"""Whether a model fits into this machine's memory."""

import re
from contextlib import suppress
from math import inf
from pathlib import Path

import torch

from trainguard.engine.bad_input import BadInput

HEADROOM = 1.2
"""For the buffers of loading, and for one short pass."""
_CGROUP = Path("/sys/fs/cgroup")


def free_bytes() -> float:
    """Infinite if the system does not report it."""
    free = [inf]
    with suppress(OSError, IndexError):
        free.append(1024 * int(re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[0]))
    with suppress(OSError, IndexError, ValueError):  # A container's limit is "max" if it has none.
        used = int(re.findall(r"(?m)^anon (\d+)", (_CGROUP / "memory.stat").read_text())[0])
        free.append(int((_CGROUP / "memory.max").read_text()) - used)
    return min(free)


def fitting_dtype(parameters: int, where: str) -> torch.dtype:
    """float32 if it fits, because it adds no rounding error."""
    free = free_bytes()
    for dtype in (torch.float32, torch.bfloat16):
        if (needed := parameters * dtype.itemsize * HEADROOM) <= free:
            return dtype
    message = (
        f"not enough memory: loading its {parameters:,} parameters needs {needed / 2**30:,.1f} GiB in 16 bits, but "
        f"{free / 2**30:,.1f} GiB are free; verify it on a machine with more RAM (no GPU is needed)"
    )
    raise BadInput("memory", message, where)
