"""Chooses the device on which the saved model is run, and moves it there."""

from contextlib import suppress
from itertools import chain

import torch
from torch import nn

from trainguard.compat import models
from trainguard.compat.shards import is_quantised
from trainguard.engine.bad_input import BadInput, cause
from trainguard.probes.free_memory import free_bytes
from trainguard.verification import memory

CPU = torch.device("cpu")
WORKING_BYTES = 2 << 30
"""Beside the weights: for the activations, the logits and the cache of `generate`."""


def named_device(name: str | int | torch.device | None) -> torch.device | None:
    """None stands for the default. Raises `BadInput` for one that cannot compute."""
    if name is None or name == "auto":
        return None
    try:
        device = torch.device(int(name) if isinstance(name, str) and name.isdigit() else name)
        torch.ones(1, device=device).item()
    except Exception as error:
        reason = cause(error).partition(". ")[0]
        raise BadInput("usage", f"the device {str(name)!r} cannot be used: {reason}") from None
    return device


def choose_device(model: nn.Module) -> torch.device:
    """An accelerator into which the model fits in 16 bits, or else the CPU."""
    needed = _bytes(model, 2) + WORKING_BYTES
    if torch.backends.mps.is_available():
        return torch.device("mps") if needed <= _room(torch.device("mps")) else CPU
    kinds = [kind for kind in ("cuda", "xpu") if getattr(torch, kind).is_available()]
    devices = [torch.device(kind, index) for kind in kinds for index in range(getattr(torch, kind).device_count())]
    # Asking a device for its free memory takes some of it, so the first that has room will do.
    return next((device for device in devices if needed <= _room(device)), CPU)


def move(model: nn.Module, device: torch.device) -> None:
    """The weights are rounded to 16 bits only if they would not fit otherwise. If that fails too, they stay."""
    if device != CPU and not is_quantised(model) and _bytes(model, 4) + WORKING_BYTES > _room(device) > 0:
        for parameter in model.parameters():
            if parameter.dtype == torch.float32:
                parameter.data = parameter.data.bfloat16()
    try:
        model.to(device)
    except (RuntimeError, ValueError):  # It is full, or the quantized weights cannot be moved.
        if models.device_of(model) != CPU:
            model.to(CPU)


def release(model: nn.Module, device: torch.device) -> None:
    """Frees its memory, whoever still refers to the model."""
    for tensor in chain(model.parameters(), model.buffers()):
        with suppress(RuntimeError):  # A quantized tensor may refuse.
            tensor.data = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    if device != CPU and hasattr(module := getattr(torch, device.type, None), "empty_cache"):
        module.empty_cache()  # type: ignore[union-attr]


def _bytes(model: nn.Module, widest: int) -> int:
    return sum(parameter.numel() * min(parameter.element_size(), widest) for parameter in model.parameters())


def _room(device: torch.device) -> float:
    """0 if it is not known."""
    if device.type == "mps":
        return min(torch.mps.recommended_max_memory(), memory.free_bytes())
    with suppress(RuntimeError):  # A device that is full, or in exclusive use, cannot be asked.
        return free_bytes(device) or 0
    return 0
