"""Follows a loop's own `GradScaler`, to which neither the model nor the optimizer refers (torch 2.6 to 2.13)."""

from collections.abc import Callable
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from trainguard.compat.patcher import Patcher

Method = Callable[..., Any]


class LossScaling:
    """`on_scaler` is called with each enabled scaler that scales a loss. `around_step` wraps `GradScaler.step`."""

    def __init__(self, patcher: Patcher, on_scaler: Callable[[GradScaler], None], around_step: Method) -> None:
        self._on_scaler = on_scaler
        self._latest: tuple[GradScaler, Any, Any] | None = None
        patcher.wrap(GradScaler, "step", around_step)
        for kind in (GradScaler, *GradScaler.__subclasses__()):  # FSDP's scaler overrides `scale`.
            if "scale" in vars(kind):
                patcher.wrap(kind, "scale", self._scale)

    def unscaled(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss of a backward pass, unscaled if a scaler has scaled a loss since the last pass."""
        latest, self._latest = self._latest, None
        if latest is None:
            return loss
        scaler, given, scaled = latest
        if loss is scaled:
            return given
        scale = scaler._get_scale_async()  # `get_scale` reads from the device.
        return loss if scale is None else loss / scale.to(loss.device, non_blocking=True)

    def _scale(self, original: Method, scaler: GradScaler, /, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        if scaler.is_enabled():
            self._latest = scaler, outputs, scaled
            self._on_scaler(scaler)
        return scaled
