"""Measures and limits a CUDA device, the same way whether it is real or emulated."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from tests import emulated_cuda


def assert_usable() -> None:
    """No kernel has met a bad index."""
    assert torch.ones(2, device="cuda").sum().item() == 2


def peak_of(action: Callable[[], object]) -> int:
    """The most bytes that the action holds on the current device, beyond those that were there before it."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    action()
    return torch.cuda.max_memory_allocated() - before


@contextmanager
def free_memory(size: int) -> Iterator[None]:
    """Only so many more bytes can be allocated on the current device."""
    gc.collect()
    index = torch.cuda.current_device()
    if emulated_cuda.is_installed():
        capacity = emulated_cuda.state().capacity
        capacity[index] = torch.cuda.memory_allocated() + size
        try:
            yield
        finally:
            capacity[index] = emulated_cuda.CAPACITY
    else:
        torch.cuda.empty_cache()
        ballast = torch.empty(max(torch.cuda.mem_get_info()[0] - size, 0), dtype=torch.uint8, device="cuda")
        yield
        del ballast


@contextmanager
def counting_syncs() -> Iterator[Callable[[], int]]:
    """Gives a function that says how often the host has waited for a device so far."""
    if emulated_cuda.is_installed():
        state = emulated_cuda.state()
        before = state.syncs
        yield lambda: state.syncs - before
        return
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: sum("synchronizing" in str(each.message) for each in caught)
        finally:
            torch.cuda.set_sync_debug_mode("default")


def description() -> str:
    return "the emulated device" if emulated_cuda.is_installed() else torch.cuda.get_device_name()
