"""Replaces the operators that behave differently on a GPU, so that a memory estimate can run on the CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainguard.compat.patcher import Patcher

# CUDA's autocast runs these in float32, but the CPU's leaves them unchanged.
_FLOAT32_OPERATORS = (
    *((functional, name) for name in ("layer_norm", "group_norm", "softmax", "log_softmax", "softplus")),
    *((torch, name) for name in ("softmax", "log_softmax", "pow")),
    *((Tensor, name) for name in ("softmax", "log_softmax")),
)


def use_cuda_autocast_rules(patcher: Patcher) -> None:
    for owner, name in _FLOAT32_OPERATORS:
        patcher.set(owner, name, _in_float32(getattr(owner, name)))


def use_fused_dropout(patcher: Patcher) -> None:
    """As on CUDA, it keeps a boolean mask for the backward pass."""

    def dropout(_: Any, tensor: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        return torch.native_dropout(tensor, p, True)[0] if training and p else tensor

    patcher.wrap(functional, "dropout", dropout)


def wrap_sdpa(patcher: Patcher, around: Callable[..., Any]) -> None:
    patcher.wrap(functional, "scaled_dot_product_attention", around)


def hide_cuda(patcher: Patcher) -> None:
    patcher.set(torch.cuda, "is_available", lambda: False)


def _in_float32(original: Callable[..., Any]) -> Callable[..., Any]:
    def operator(value: Any, /, *args: Any, **kwargs: Any) -> Any:
        casts = torch.is_autocast_enabled("cpu") and isinstance(value, Tensor) and value.is_floating_point()
        return original(value.float() if casts and kwargs.get("dtype") is None else value, *args, **kwargs)

    return operator
