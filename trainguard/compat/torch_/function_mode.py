"""The places where torch behaves differently under a `TorchFunctionMode`, so that a trace has to be suspended."""

from collections.abc import Callable
from typing import Any

import torch

from trainguard.compat.models import INFERENCE_FAST_PATHS
from trainguard.compat.patcher import Patcher
from trainguard.compat.torch_.tensors import SWITCHES_COMPILER, compiler_module

outside_modes = torch._C.DisableTorchFunction
"""A context in which no mode sees the calls, so that trainguard's own are not taken for the model's."""


def wrap_compiler_switch(patcher: Patcher, around: Callable[..., Any]) -> None:
    """`around(original, callback)` is called as each compiled function begins and returns."""
    if (compiler := compiler_module()) is not None:
        patcher.wrap(compiler, SWITCHES_COMPILER, around)


def wrap_inference_fast_paths(patcher: Patcher, around: Callable[..., Any]) -> None:
    """Wraps `forward` of the layers that use other kernels in evaluation mode."""
    for kind in INFERENCE_FAST_PATHS:
        patcher.wrap(kind, "forward", around)
