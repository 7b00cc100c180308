"""Compares a kernel's result with that of a reference implementation."""

from collections.abc import Callable
from typing import Any

import torch

from trainguard.compat.torch_.tensors import tree_map_only
from trainguard.inspection.randomness import randomness_kept


def expectation(reference: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> tuple[Any, list[Any]]:
    """What the reference returns for copies of the arguments, and those copies afterwards."""
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), (args, kwargs))
    with randomness_kept(), torch.no_grad():
        return reference(*args, **kwargs), [*args, *kwargs.values()]


def difference(result: Any, arguments: list[Any], expected: Any, expected_arguments: list[Any]) -> str | None:
    """A kernel that returns nothing works in place, so its arguments are compared."""
    tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
    if expected is None:
        return _compare(tensors, [value for value in expected_arguments if isinstance(value, torch.Tensor)])
    if result is None and isinstance(expected, torch.Tensor):
        # The reference does not say which argument is written, so any of that shape may hold the result.
        differences = [_compare(tensor, expected) for tensor in tensors if tensor.shape == expected.shape]
        if differences:
            return None if None in differences else differences[0]
    return _compare(result, expected)


def _compare(actual: Any, expected: Any) -> str | None:
    if isinstance(actual, tuple | list) and isinstance(expected, tuple | list) and len(actual) == len(expected):
        return next(filter(None, map(_compare, actual, expected)), None)
    tolerance: dict[str, Any] = {}
    if isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor):
        actual = actual.detach()
        inexact = [tensor.dtype for tensor in (actual, expected) if tensor.is_floating_point() or tensor.is_complex()]
        if inexact and expected.numel():
            # Kernels sum in another order, and float32 ones may multiply in TF32. A misread tensor differs far more.
            relative = max(1e-6 if (eps := torch.finfo(kind).eps) < 1e-10 else max(4 * eps, 2e-3) for kind in inexact)
            scale = float(expected.abs().float().nan_to_num(0, 0, 0).mean())
            tolerance = {"rtol": relative, "atol": 2 * relative * scale + 1e-7}
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True, check_dtype=False, check_device=False, **tolerance)
    except (AssertionError, TypeError) as error:
        return "; ".join(line for line in str(error).splitlines() if line and "not close" not in line)[:400]
    return None
