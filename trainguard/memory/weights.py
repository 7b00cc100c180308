"""Replaces a model's weights with counted tensors, in the dtypes that the job will use."""

import re
from collections.abc import Callable, Collection, Iterator
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from trainguard.checks.run.facts.memory import Deployment
from trainguard.compat import models
from trainguard.isolation.dry_run import internal_code, user_code
from trainguard.memory import kernels
from trainguard.memory.counting import Counted, Counting, block_of, empty
from trainguard.probes.fake_weights import replace_tensors

_kept: list[Tensor] = []
"""The real tensors. They are kept because a forked child must not free an accelerator's memory."""


def count_weights(
    model: nn.Module, dtype: torch.dtype | None = None, only: Callable[[Tensor], bool] = lambda _: True
) -> None:
    """With `dtype`, floating parameters are cast to it."""

    def counted(tensor: Tensor) -> Tensor:
        is_parameter = isinstance(tensor, nn.Parameter)
        casts = dtype and is_parameter and tensor.is_floating_point() and only(tensor)
        if type(tensor) is Counted and not (casts and tensor.dtype is not dtype and not _is_packed(tensor)):
            return tensor
        if not is_parameter and tensor.is_cpu:
            Counting.current.enter(tensor)
            return tensor
        made: Tensor = empty(models.full_shape(tensor), dtype if dtype and casts else tensor.dtype)
        return nn.Parameter(made, tensor.requires_grad) if is_parameter else made

    replaced = internal_code(replace_tensors)(model, user_code()(counted))  # Some tensor types cannot be counted.
    _kept.extend(tensor for tensor in replaced if type(tensor) is not Counted)


def _is_packed(tensor: Counted) -> bool:
    return Counting.current.ledger.sizes[tensor.block.number] < tensor.numel() * tensor.element_size()


def is_loaded_in_float32(model: nn.Module, deployment: Deployment) -> bool:
    """PEFT casts what a quantised model has left to float32, whatever it was loaded in."""
    if deployment.bits and getattr(getattr(model, "config", None), "dtype", None) in (torch.bfloat16, torch.float16):
        return False
    return models.is_mostly_float32(model)


def quantise(model: nn.Module, deployment: Deployment) -> None:
    """The frozen linear layers, except the head."""
    base = models.without_adapters(model)
    body = getattr(base, "base_model", base)
    for layer in body.modules() if deployment.bits else ():
        shape = (layer.out_features, layer.in_features) if isinstance(layer, nn.Linear) else None
        if type(layer).__name__ == "Conv1D":
            shape = layer.nf, layer.weight.shape[0]
        if shape and not layer.weight.requires_grad:
            kernels.quantise(layer, shape, deployment.bits or 0, double=deployment.double_quantisation)


def blocks(tensors: Any) -> set[int]:
    return {block.number for each in tensors if isinstance(each, Tensor) and (block := block_of(each)) is not None}


def units(model: nn.Module) -> Iterator[list[nn.Parameter]]:
    """What a sharded run gathers together: first the parameters outside the repeated layers, then each layer's."""
    stacks = [part for part in model.modules() if isinstance(part, nn.ModuleList) and len(part) > 1]
    inner = {id(part) for stack in stacks for layer in stack for part in layer.modules()}
    layers = [list(layer.parameters()) for stack in stacks if id(stack) not in inner for layer in stack]
    inside = {id(parameter) for layer in layers for parameter in layer}
    yield [parameter for parameter in model.parameters() if id(parameter) not in inside]
    yield from layers


def parameter_counts(model: nn.Module) -> tuple[int, int]:
    """All, and the trainable ones. bitsandbytes packs two 4-bit weights into a byte."""
    sizes = [
        (
            prod(getattr(getattr(each, "quant_state", None), "shape", None) or models.full_shape(each)),
            each.requires_grad,
        )
        for each in model.parameters()
        if not nn.parameter.is_lazy(each)
    ]
    return sum(size for size, _ in sizes), sum(size for size, is_trained in sizes if is_trained)


def unused(model: nn.Module, reached: Collection[Tensor]) -> list[nn.Parameter]:
    """Such as a vision tower on text-only data. A skipped expert or layer counts as used if a sibling was reached."""
    kinds = {each: re.sub(r"\d+", "", name) for name, each in model.named_parameters() if each.requires_grad}
    used = {kind for each, kind in kinds.items() if each in reached}
    return [each for each, kind in kinds.items() if kind not in used]
