"""Trainguard's own tensors are created on the CPU, whatever the program's default device is."""

import pytest
import torch

from trainguard.compat.torch_.devices import host_as_default


@pytest.fixture(autouse=True)
def _no_default_device():
    """After `set_default_device(None)`, torch 2.6's `get_default_device` raises, which accelerate calls."""
    yield
    torch.set_default_device(None)
    del torch._GLOBAL_DEVICE_CONTEXT.device_context


def test_under_a_default_device():
    torch.set_default_device("cuda:0")
    with host_as_default():
        assert torch.empty(1).is_cpu


def test_under_another_mode_after_the_default_device_was_reset():
    torch.set_default_device(None)
    with torch.overrides.BaseTorchFunctionMode(), host_as_default():
        assert torch.empty(1).is_cpu


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its get_default_device misses a device context")
def test_inside_a_device_context():
    with torch.device("cuda:0"), host_as_default():
        assert torch.empty(1).is_cpu
