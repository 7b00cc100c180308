"""Reads the state of DeepSpeed's ZeRO optimizers, and hooks in between backward pass and update (deepspeed 0.20).

Needed while accelerate steps the engine inside `backward`, and DeepSpeed reports a norm that is not finite as -1.
"""

from collections.abc import Callable
from math import hypot, nan
from typing import Any

import torch
from torch import nn

from trainguard.compat.optimizers import innermost
from trainguard.compat.patcher import Patcher
from trainguard.compat.torch_.host_copy import HostCopy

Around = Callable[..., Any]

_NORM = "get_grad_norm_direct"
_OFFLOADED_NORM = "complete_grad_norm_calculation_for_cpu_offload"
_CLIP = "unscale_and_clip_grads"
_PREPARE = "_prepare_sub_group"
_STAGE_2, _STAGE_3 = "deepspeed.runtime.zero.stage_1_and_2", "deepspeed.runtime.zero.stage3"


def parameter_groups(optimizer: Any) -> list[dict[str, Any]]:
    """An optimizer's parameter groups, with the model's parameters in place of DeepSpeed's flat master weights."""
    groups = list(getattr(optimizer, "param_groups", ()))
    if (held := _model_groups(optimizer)) is None:
        return groups
    places = vars(innermost(optimizer)).get("sub_group_to_group_id") or range(len(held))
    return [{**groups[places[number]], "params": parameters} for number, parameters in enumerate(held)]


def keeps_master_weights(optimizer: Any) -> bool:
    return _model_groups(optimizer) is not None


def _model_groups(optimizer: Any) -> list[list[nn.Parameter]] | None:
    inner = innermost(optimizer)
    attributes = vars(inner) if type(inner).__module__.startswith("deepspeed.") else {}
    return attributes.get("bit16_groups") or attributes.get("fp16_groups") or attributes.get("bf16_groups")


class MasterWeights:
    """This rank's partition of the master weights that ZeRO updates, looked up by the model's parameter."""

    def __init__(self, optimizer: Any) -> None:
        self._zero = zero = innermost(optimizer)
        self.optimizer = zero.optimizer
        self._places: dict[int, tuple[int, int, int]] = {}
        """The number of the flat tensor, and the start and the length within it."""
        for parameter in (parameter for group in _model_groups(zero) or () for parameter in group):
            if type(zero).__module__ == _STAGE_3:
                self._places[id(parameter)] = zero.grad_position[zero.get_param_id(parameter)]
            elif (link := parameter._hp_mapping) is not None:  # type: ignore[attr-defined]
                address = link.hp_fragment_address
                self._places[id(parameter)] = link.param_group_index, address.start, address.numel

    @staticmethod
    def fits(optimizer: Any) -> bool:
        """Other ZeRO variants update only some of the weights in a step, or update them in the background."""
        zero = innermost(optimizer)
        return type(zero).__module__ in (_STAGE_2, _STAGE_3) and not vars(zero).get("zenflow")

    @property
    def dtype(self) -> torch.dtype:
        return self._flat(0).dtype

    def weight(self, parameter: nn.Parameter) -> torch.Tensor | None:
        return self._part(parameter, torch.Tensor.detach)

    def gradient(self, parameter: nn.Parameter) -> torch.Tensor | None:
        """Available only while ZeRO updates the parameter's group."""
        return self._part(parameter, lambda flat: flat.grad)

    def _flat(self, number: int) -> torch.Tensor:
        zero = self._zero
        is_third = type(zero).__module__ == _STAGE_3
        return (zero.fp32_partitioned_groups_flat if is_third else zero.single_partition_of_fp32_groups)[number]

    def _part(self, parameter: nn.Parameter, of: Callable[[torch.Tensor], torch.Tensor | None]) -> torch.Tensor | None:
        if (place := self._places.get(id(parameter))) is None:
            return None
        number, start, length = place
        whole = of(self._flat(number))
        # What is offloaded to NVMe is empty between uses.
        return whole[start : start + length] if whole is not None and whole.numel() >= start + length else None


class ZeroStep:
    """Keeps the norms that ZeRO computes anyway.

    Once ZeRO has decided to apply the step, `committed` is called, and then `before_group` for each group that it is
    about to update.
    """

    def __init__(self, optimizer: Any, committed: Callable[[], None], before_group: Callable[[], None]) -> None:
        self._optimizer, self._committed, self._before_group = innermost(optimizer), committed, before_group
        self._norms: list[tuple[HostCopy, float]] = []
        self._shards: list[tuple[Any, Any]] = []
        self.applies = False

    def install(self, patcher: Patcher, contained: Callable[[Around], Around]) -> None:
        patcher.wrap(self._optimizer, _NORM, contained(self._norm_of_shards))
        patcher.wrap(self._optimizer, _OFFLOADED_NORM, contained(self._group_norm))
        patcher.wrap(self._optimizer, _CLIP, contained(self._clip))
        if type(self._optimizer).__module__ == _STAGE_3:  # With CPU Adam, stage 3 leaves clipping to the optimizer.
            patcher.wrap(self._optimizer, _PREPARE, contained(self._prepare))

    @staticmethod
    def fits(optimizer: Any) -> bool:
        return all(hasattr(innermost(optimizer), name) for name in (_NORM, _CLIP))

    @property
    def scales_loss(self) -> bool:
        """With loss scaling, occasional overflows are normal."""
        attributes = vars(self._optimizer)
        return attributes.get("dtype") == torch.float16 or attributes.get("torch_autocast_gradscaler") is not None

    def norm(self) -> float | None:
        """The same on every rank. None if the step was skipped before its norm was computed."""
        norms = [float(copy.get()) / scale for copy, scale in self._norms]
        return hypot(*(nan if norm < 0 else norm for norm in norms)) if norms else None

    def gradients(self) -> dict[int, torch.Tensor]:
        """This rank's part of each gradient, by the `id` of its parameter. Offloaded ones are not among them."""
        found: dict[int, torch.Tensor] = {}
        for gradients, parameters in self._shards:
            unpadded = (gradient for gradient in gradients if not getattr(gradient, "_zero_padding", False))
            found |= dict(zip(map(id, parameters), unpadded, strict=False))
        return found

    def clear(self) -> None:
        self._norms, self._shards, self.applies = [], [], False

    def _norm_of_shards(self, original: Around, *args: Any, **kwargs: Any) -> Any:
        if len(args) >= 2:
            self._shards.append((args[0], args[1]))
        return self._group_norm(original, *args, **kwargs)

    def _group_norm(self, original: Around, *args: Any, **kwargs: Any) -> Any:
        norm = original(*args, **kwargs)
        self._norms.append((HostCopy(torch.as_tensor(norm)), float(getattr(self._optimizer, "loss_scale", 1))))
        return norm

    def _clip(self, original: Around, *args: Any, **kwargs: Any) -> Any:
        self._announce()
        return original(*args, **kwargs)

    def _prepare(self, original: Around, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._announce()
        return result

    def _announce(self) -> None:
        if self._norms:
            self.applies = True
            self._committed()
            self.clear()
        self._before_group()
