"""Private parts of torch, as of 2.6 to 2.13."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils.data._utils.pin_memory import pin_memory

__all__ = ["FakeTensorMode", "base_of", "has_values", "leave_mode", "pin_memory", "quiet_fakes", "version"]


def version(tensor: torch.Tensor) -> int:
    """A counter of in-place writes, shared with all the tensor's views."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def has_values(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def leave_mode(mode: TorchFunctionMode) -> None:
    """Remove a mode even if others were entered after it."""
    stack = _get_current_function_mode_stack()
    for _ in stack:
        _pop_mode()
    for other in stack:
        if other is not mode:
            _push_mode(other)


@contextmanager
def quiet_fakes() -> Iterator[None]:
    """Fake tensors log a traceback for every exception that they raise."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled
