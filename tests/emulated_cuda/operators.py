"""Operators that CUDA has and the CPU lacks, or that torch chooses by the device."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tests.emulated_cuda.fused import fused, in_one_kernel

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")


def _addmm(
    start: Tensor, left: Tensor, right: Tensor, out_dtype: torch.dtype, *, out: Tensor | None = None, **factors: Any
) -> Tensor:
    with in_one_kernel(left.device.index):
        result = torch.addmm(start.to(out_dtype), left.to(out_dtype), right.to(out_dtype), **factors)
        if out is not None:
            result = out.copy_(result)
    return result


def _mm(left: Tensor, right: Tensor, out_dtype: torch.dtype, *, out: Tensor | None = None) -> Tensor:
    return _addmm(left.new_zeros(()), left, right, out_dtype, out=out)


def _histc(values: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """The router of a mixture of experts counts integers, which the CPU's kernel does not take."""
    counts = values.new_empty(bins, dtype=torch.float64)
    return aten.histc.out(values.double(), bins, min, max, out=counts).to(values.dtype)


def _silu_backward(gradient: Tensor, inputs: Tensor) -> Tensor:
    """Without a kernel for the device, torch would take it apart into operators with temporaries."""
    return aten.silu_backward.grad_input(gradient, inputs, grad_input=torch.empty_like(gradient))


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Like a GPU's fused kernels, it keeps no attention matrix. The CPU's takes no dropout and trains no mask."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -torch.inf)
    can_fuse = (
        all(each.ndim == 4 and each.numel() and each.stride(-1) == 1 for each in (query, key, value))
        and all(each.shape[::3] == query.shape[::3] for each in (key, value))
        and key.shape == value.shape
        and (enable_gqa or key.shape[1] == query.shape[1])
        and (attn_mask is None or attn_mask.ndim in (2, 4))
    )
    if can_fuse and not (dropout_p or (attn_mask is not None and attn_mask.requires_grad)):
        kernel = aten._scaled_dot_product_flash_attention_for_cpu
        return kernel(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]

    def plain(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
        kernel = aten._scaled_dot_product_attention_math
        return kernel(query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]

    inputs = (query, key, value) if attn_mask is None else (query, key, value, attn_mask)
    if not can_fuse:
        return plain(*inputs)
    return fused(lambda *given: plain(*given).transpose(1, 2).contiguous(), *inputs, keeps_output=True).transpose(1, 2)


def _lstm_cell(
    inputs: Tensor, hidden: Tensor, cell: Tensor, input_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(inputs, input_bias) + _biased(hidden, hidden_bias)
    entering, forgetting, candidate, leaving = gates.chunk(4, 1)
    cell = forgetting.sigmoid() * cell + entering.sigmoid() * candidate.tanh()
    return leaving.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    inputs: Tensor, hidden: Tensor, state: Tensor, input_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    inputs, hidden = _biased(inputs, input_bias), _biased(hidden, hidden_bias)
    reset, update, _ = (inputs + hidden).sigmoid().chunk(3, 1)
    candidate = (inputs.chunk(3, 1)[2] + reset * hidden.chunk(3, 1)[2]).tanh()
    return candidate + update * (state - candidate), inputs


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _as_one_kernel(update: Callable[..., None]) -> Callable[..., None]:
    def update_step(optimizer: Any, group: Any, parameter: Tensor, *indices: int) -> None:
        with in_one_kernel(parameter.device.index or 0):
            update(optimizer, group, parameter, *indices)

    return update_step


def install() -> None:
    if optimizers := sys.modules.get("bitsandbytes.optim.optimizer"):
        for kind in (optimizers.Optimizer1State, optimizers.Optimizer2State):
            kind.update_step = _as_one_kernel(kind.update_step)
    for name in ("dtype", "dtype_out"):
        _library.impl(f"addmm.{name}", _addmm, "CUDA")
        _library.impl(f"mm.{name}", _mm, "CUDA")
    _library.impl("histc", _histc, "CUDA")
    _library.impl("silu_backward", _silu_backward, "CUDA")
    for key in ("AutogradCUDA", "CUDA"):
        _library.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        _library.impl("_thnn_fused_gru_cell", _gru_cell, key)
        _library.impl("scaled_dot_product_attention", _attention, key)
    for name in ("cudnn_ctc_loss", "cudnn_ctc_loss.Tensor", "miopen_ctc_loss", "miopen_ctc_loss.Tensor"):
        _library.impl(f"_use_{name}", lambda *args: False, "CUDA")
