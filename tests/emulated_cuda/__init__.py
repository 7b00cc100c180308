"""Emulated CUDA devices for a CPU-only build of torch.

There are up to four, called `cuda`, so programs run unedited. They need Linux, g++ and torch 2.13, and are compiled
into `build/` on first use.

Like a GPU:
- The host cannot read a tensor's address, and devices cannot be mixed. Reads count as syncs.
- Allocations are counted in blocks of 512 bytes, and can run out.
- A bad index ends the context.
- A forked child can use neither the device nor pinned memory, and autograd has device threads.
- Hub kernels are on by default. They, flash attention and process groups called `nccl` refuse host tensors.

Unlike a GPU:
- Each operator is the CPU's, with its rounding and speed. Hub kernels and flash attention are plain torch.
- Every call finishes before it returns, so races between streams cannot show, and a bad index raises at once.
- There are no kernel workspaces, caching, fragmentation or paged memory.
- gloo carries the data of `nccl` groups. Each collective blocks, and there is no NCCL watchdog.

Call `install()` before Transformers is imported, or start a program with `python -m tests.emulated_cuda`.
Where there is a real GPU, `install()` does nothing.
"""

import importlib
import logging
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

CAPACITY = 24 << 30
_LIBRARY = f"{__name__}.library"


def is_installed() -> bool:
    return _LIBRARY in sys.modules


def obstacle() -> str | None:
    """Why there can be no CUDA device here, real or emulated."""
    import torch

    if torch.cuda.is_available():
        return None
    if sys.platform != "linux" or torch.backends.cuda.is_built() or not torch.__version__.startswith("2.13."):
        return "there is no GPU, and the emulated device needs Linux and the CPU-only build of torch 2.13"
    return None


def install() -> None:
    """One device, or one for each rank that a launcher has started on this machine."""
    import torch

    if torch.cuda.is_available():
        return
    if reason := obstacle():
        raise RuntimeError(reason)
    os.environ.setdefault("HF_HUB_OFFLINE", "1")
    importlib.import_module(f"{__name__}.triton_").install()
    if find_spec("bitsandbytes"):  # Imported before there is a device, it serves "cuda" with its plain torch operators.
        uncompiled = mock.patch("torch.compile", lambda code=None, **_: code or (lambda code: code))
        with uncompiled, mock.patch.object(logging.Logger, "warning"):  # It looks for a kernel on the hub.
            importlib.import_module("bitsandbytes")
    state().devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    state().capacity[:] = [CAPACITY] * len(state().capacity)
    for part in ("torch_cuda", "operators", "nccl", "hub_kernels"):
        importlib.import_module(f"{__name__}.{part}").install()
    sys.path.append(str(Path(__file__).with_name("site")))  # flash-attn, in plain torch.


def state() -> Any:
    """The counters and switches of cpp/state.h. Tests that a real GPU can run too use `tests/gpu/devices.py`."""
    return importlib.import_module(_LIBRARY).state
