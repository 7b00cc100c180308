"""Substitutes for GPU kernels. They compute nothing, but allocate and keep the same memory as the real ones.

Hub kernels without a substitute, such as the rotary embedding's and Mamba's, are counted as plain torch, which takes
more. TRL's chunked loss is counted with its Triton kernels, unless this machine has a GPU and no Triton.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from trainguard.compat import trl_chunked_loss
from trainguard.compat.patcher import Patcher
from trainguard.compat.torch_ import gpu_operators
from trainguard.compat.transformers_ import placing
from trainguard.compat.transformers_.attention_backend import use_attention_function
from trainguard.memory.counting import allocate_next_to, empty

FUSED_HUB_LAYERS = ("RMSNorm", "SiLU", "GeLU", "GeluTanh", "NewGELU", "FastGELU", "QuickGELU")


class _Kernel(torch.autograd.Function):
    """`make` gives the output and what is kept for the backward pass, in which `scratch` bytes are needed too."""

    @staticmethod
    def forward(ctx: Any, make: Callable[[], tuple[Tensor, ...]], scratch: int, *inputs: Tensor) -> Tensor:
        allocate_next_to(inputs[0])
        output, *kept = make()
        ctx.save_for_backward(*kept)
        ctx.scratch, ctx.layouts = scratch, [(each.shape, each.dtype) for each in inputs]
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # Gradient checkpointing reruns the layer here.
        allocate_next_to(gradient)
        held = saved, empty((ctx.scratch,), torch.uint8)  # noqa: F841 (until the gradients exist)
        wanted = zip(ctx.layouts, ctx.needs_input_grad[2:], strict=True)
        return None, None, *(empty(*layout) if is_needed else None for layout, is_needed in wanted)


def _half(tensor: Tensor) -> Tensor:
    return tensor.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else tensor


def use_gpu_operators(patcher: Patcher, *, triton: bool) -> None:
    gpu_operators.use_cuda_autocast_rules(patcher)
    gpu_operators.use_fused_dropout(patcher)
    gpu_operators.wrap_sdpa(patcher, _sdpa)
    trl_chunked_loss.skip_in_place_kernels(patcher, triton=triton)


def _sdpa(
    _: Any, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *a: Any, **k: Any
) -> Tensor:
    """Flash or memory-efficient attention. The latter keeps a mask, which each call first makes additive."""
    query, key, value = map(_half, (query, key, value))
    if query.dtype is torch.float32 and key.shape[1] != query.shape[1]:  # No fused kernel supports GQA in float32.
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
        return torch.softmax(query @ key.transpose(-1, -2), -1) @ value
    masks = [] if attn_mask is None else [attn_mask.to(query.dtype)]
    return _attend(query, key, value, *masks).transpose(1, 2)


def _attend(query: Tensor, key: Tensor, value: Tensor, *masks: Tensor) -> Tensor:
    """Returns (batch, tokens, heads, head size). The backward pass sums the query's gradient in float32."""
    rows, heads, length, _ = query.shape

    def make() -> tuple[Tensor, ...]:
        output = empty((rows, length, heads, value.shape[-1]), query.dtype)
        return output, output, empty((rows, heads, length), torch.float32), query, key, value, *masks

    return _Kernel.apply(make, 4 * query.numel(), query, key, value, *masks)


def use_flash_attention(model: nn.Module) -> None:
    """Flash attention needs no square mask."""

    def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
        return _attend(*map(_half, (query, key, value))), None

    use_attention_function(model, attend)


def quantise(layer: Any, shape: tuple[int, int], bits: int, *, double: bool) -> None:
    """As bitsandbytes does. The weight is unpacked for each product, and not kept. `shape` is outputs by inputs."""
    count = prod(shape)
    scales = 4 * shape[0] if bits == 8 else count // 64 + count // 4096 if double else count // 16
    stored = layer.weight
    dtype = stored.dtype if stored.is_floating_point() else torch.bfloat16
    layer._parameters["weight"] = nn.Parameter(empty(shape, dtype, count * bits // 8 + scales), requires_grad=False)

    def forward(inputs: Tensor) -> Tensor:
        computed = _half(inputs)
        unpacked = count * computed.element_size()

        def make() -> tuple[Tensor]:
            weight = empty((unpacked,), torch.uint8)  # noqa: F841 (until the output exists)
            return (empty((*inputs.shape[:-1], shape[0]), computed.dtype),)

        return _Kernel.apply(make, unpacked, computed).to(inputs.dtype)

    layer.forward = forward


def use_hub_kernels(model: nn.Module) -> set[str]:
    """Returns the names of the layers and functions that get one. Those of `FUSED_HUB_LAYERS` keep only their input."""
    names = set()
    for part in model.modules():
        names.update(placing.hub_function_names(part))
        if name := placing.hub_layer_name(part):
            names.add(name)
        if name in FUSED_HUB_LAYERS:
            part.forward = partial(_norm, part) if name == "RMSNorm" else _activation
    return names


def _activation(inputs: Tensor) -> Tensor:
    return _Kernel.apply(lambda: (empty(inputs.shape, inputs.dtype), inputs), 0, inputs)


def use_liger(model: Any) -> None:
    """Its norms keep their input, its gates their two factors, and its loss makes the logits in chunks."""
    for part in model.modules():
        if type(part).__name__.endswith("RMSNorm") and isinstance(getattr(part, "weight", None), Tensor):
            part.forward = partial(_norm, part)
        elif {"gate_proj", "up_proj", "down_proj"} <= part._modules.keys():
            part.forward = partial(_gated, part)
    if (
        (head := model.get_output_embeddings()) is not None
        and model.can_generate()
        and not model.config.is_encoder_decoder
    ):
        _fuse_loss(model, head)


def _norm(norm: Any, inputs: Tensor) -> Tensor:
    def make() -> tuple[Tensor, ...]:
        return empty(inputs.shape, inputs.dtype), inputs, empty(inputs.shape[:-1], torch.float32)

    return _Kernel.apply(make, 0, inputs, *norm.parameters())


def _gated(block: Any, inputs: Tensor) -> Any:
    gate, up = block.gate_proj(inputs), block.up_proj(inputs)
    return block.down_proj(_Kernel.apply(lambda: (empty(gate.shape, gate.dtype), gate, up), 0, gate, up))


def _fuse_loss(model: Any, head: Any) -> None:
    hidden: list[Tensor] = []
    fuses, plain_head, plain_loss = False, head.forward, model.loss_function

    def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal fuses
        fuses = model.training and kwargs.get("labels") is not None
        return original(*args, **kwargs)

    def logits(states: Tensor) -> Any:
        if not fuses:
            return plain_head(states)
        hidden.append(states)
        return empty((*states.shape[:-1], 0), states.dtype)

    def loss(*args: Any, **kwargs: Any) -> Any:
        if not hidden:
            return plain_loss(*args, **kwargs)
        states, (vocabulary, width) = hidden.pop(), head.weight.shape
        tokens = -(-states.numel() // width // -(-vocabulary // width))

        def make() -> tuple[Tensor, ...]:
            gradients = [empty(each.shape, each.dtype) for each in (states, head.weight) if each.requires_grad]
            chunk = empty((1 << (tokens - 1).bit_length(), vocabulary), _half(states).dtype)  # noqa: F841
            share = [empty(head.weight.shape, torch.float32)] if head.weight.requires_grad else []  # noqa: F841
            return empty((), torch.float32), *gradients

        return _Kernel.apply(make, 0, states, head.weight)

    model.forward, head.forward, model.loss_function = partial(forward, model.forward), logits, loss
