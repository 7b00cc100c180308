"""Watches one computation of the loss for any sign that it allows for gradient accumulation."""

import inspect
from typing import Any

import torch

from trainguard.tracing.mode import Call, Listener

_DIVISIONS = ("div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__")
_PRODUCTS = ("mul", "mul_", "multiply", "__mul__", "__rmul__", "__imul__")


class ScalingTrace(Listener):
    def __init__(self, count: torch.Tensor | None, accumulation: int) -> None:
        self._count, self._accumulation = count, accumulation
        self.averages = self.compensates = False

    def after(self, call: Call) -> None:
        name, args, kwargs, result = call.name, call.args, call.kwargs, call.result
        if self._count is not None and any(value is self._count for value in (*args, *kwargs.values())):
            self.compensates = True
        if isinstance(result, torch.Tensor) and result.ndim == 0:
            numbers = [value for value in args if isinstance(value, int | float)]
            if name in _DIVISIONS:
                self.compensates |= self._accumulation in numbers
            elif name in _PRODUCTS:
                self.compensates |= 1 / self._accumulation in numbers
            mean = name in ("mean", "nanmean", *_DIVISIONS) or kwargs.get("reduction") in ("mean", "batchmean")
            self.averages |= mean and result.is_floating_point()


def reads_accumulation_count(function: Any) -> bool:
    """Arithmetic on plain numbers is hidden from a trace, but the attribute's name stands in the code."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return any(name.endswith("gradient_accumulation_steps") for name in getattr(code, "co_names", ()))
