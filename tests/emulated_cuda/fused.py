"""Makes plain torch code take the device memory of one fused kernel."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tests.emulated_cuda.library import generators, state


def fused(compute: Callable[..., Tensor], *inputs: Tensor, keeps_output: bool = False) -> Tensor:
    """It keeps only its inputs for the backward pass, and its temporaries count neither for the peak nor the limit."""
    return _Fused.apply(compute, keeps_output, *inputs)


@contextmanager
def in_one_kernel(device: int) -> Iterator[None]:
    peak, capacity = state.peak[device], state.capacity[device]
    state.capacity[device] = 1 << 60
    try:
        with torch.autocast("cuda", enabled=False):
            yield
    finally:
        state.peak[device], state.capacity[device] = max(peak, min(state.allocated[device], capacity)), capacity
    if state.allocated[device] > capacity:
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate a kernel's result")


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[..., Tensor], keeps_output: bool, *inputs: Tensor) -> Tensor:
        ctx.compute, ctx.device = compute, inputs[0].device.index
        ctx.random = generators[ctx.device].get_state()
        with in_one_kernel(ctx.device):
            output = compute(*inputs)
        ctx.save_for_backward(*inputs, *[output] * keeps_output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        needed, generator = ctx.needs_input_grad[2:], generators[ctx.device]
        saved = zip(ctx.saved_tensors, needed, strict=False)
        inputs, later = [each.detach().requires_grad_(is_needed) for each, is_needed in saved], generator.get_state()
        generator.set_state(ctx.random)  # The same dropout again.
        with in_one_kernel(ctx.device), torch.enable_grad():
            wanted = [each for each in inputs if each.requires_grad]
            found = iter(torch.autograd.grad(ctx.compute(*inputs), wanted, gradient, allow_unused=True))
        generator.set_state(later)
        return None, None, *(next(found) if is_needed else None for is_needed in needed)
