"""Keeps a script's models where they are, whichever device it asks for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from trainguard.compat.models import has_weights
from trainguard.compat.patcher import Patcher

_FIRST_WITH_BF16 = (8, 0)


def patch_device_moves(patcher: Patcher) -> None:
    patcher.wrap(nn.Module, "to", _to)
    for name in ("cuda", "xpu"):
        patcher.wrap(nn.Module, name, _stay)
    patcher.wrap(nn.Module, "cpu", lambda original, model: model if not has_weights(model) else original(model))
    if not torch.cuda.is_available():
        patcher.wrap(torch.Tensor, "to", _to)
        patcher.wrap(torch.Tensor, "cuda", _stay)
        patcher.wrap(torch.cuda, "current_device", lambda original: 0)
        patcher.wrap(torch.cuda, "set_device", lambda original, device: None)
        patcher.wrap(torch.cuda, "get_device_capability", lambda original, device=None: _FIRST_WITH_BF16)


def _stay(original: Callable[..., Any], subject: Any, /, *args: Any, **kwargs: Any) -> Any:
    return subject


def _to(original: Callable[..., Any], subject: Any, /, *args: Any, **kwargs: Any) -> Any:
    device = args[0] if args else kwargs.get("device")
    if not isinstance(device, str | int | torch.device):
        return original(subject, *args, **kwargs)
    kind = "cuda" if isinstance(device, int) else torch.device(device).type
    if kind == "meta" or (kind == "cpu" and not (isinstance(subject, nn.Module) and not has_weights(subject))):
        return original(subject, *args, **kwargs)
    dtype = args[1] if len(args) > 1 else kwargs.get("dtype")
    return subject if dtype is None else original(subject, dtype)
