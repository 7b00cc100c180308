"""Getting between the backward pass and the update of DeepSpeed's ZeRO optimizers (deepspeed 0.20).

Needed while accelerate steps the engine inside `backward`, and DeepSpeed reports a norm that is not finite as -1.
"""

from collections.abc import Callable
from typing import Any

import torch

from trainguard.compat.optimizers import innermost
from trainguard.compat.patcher import Patcher

_NORM = "get_grad_norm_direct"
_OFFLOADED_NORM = "complete_grad_norm_calculation_for_cpu_offload"
_CLIP = "unscale_and_clip_grads"


class ZeroStep:
    """Keeps the norms that ZeRO computes anyway, and calls `committed` once it has decided to apply the step."""

    def __init__(self, optimizer: Any, patcher: Patcher, committed: Callable[[], None]) -> None:
        self._optimizer, self._committed = innermost(optimizer), committed
        self._norms: list[torch.Tensor] = []
        self._shards: list[tuple[Any, Any]] = []
        self.applies = False
        patcher.wrap(self._optimizer, _NORM, self._norm_of_shards)
        patcher.wrap(self._optimizer, _OFFLOADED_NORM, self._group_norm)
        patcher.wrap(self._optimizer, _CLIP, self._clip)

    @staticmethod
    def fits(optimizer: Any) -> bool:
        return all(hasattr(innermost(optimizer), name) for name in (_NORM, _CLIP))

    def norm(self) -> torch.Tensor | None:
        """The same on every rank. None if the step was given up before its norm was known."""
        if not self._norms:
            return None
        norms = torch.stack([norm.to(self._norms[0].device) for norm in self._norms])
        return norms.masked_fill(norms < 0, torch.nan).norm()

    def gradients(self) -> dict[int, torch.Tensor]:
        """This rank's part of each gradient, by the `id` of its parameter. Offloaded ones are not among them."""
        return {
            id(parameter): gradient
            for gradients, parameters in self._shards
            for gradient, parameter in zip(gradients, parameters, strict=False)
        }

    def clear(self) -> None:
        self._norms, self._shards, self.applies = [], [], False

    def _norm_of_shards(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if len(args) >= 2:
            self._shards.append((args[0], args[1]))
        return self._group_norm(original, *args, **kwargs)

    def _group_norm(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        norm = original(*args, **kwargs)
        self._norms.append(torch.as_tensor(norm).float().reshape(()) / getattr(self._optimizer, "loss_scale", 1))
        return norm

    def _clip(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._norms:
            self.applies = True
            self._committed()
            self.clear()
        return original(*args, **kwargs)
