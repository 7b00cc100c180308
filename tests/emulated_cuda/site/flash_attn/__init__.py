"""The calls of flash-attn in plain torch. Like the real ones, they need a CUDA device and half precision."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

flash_attn_with_kvcache = None


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    **_: Any,
) -> Tensor:
    if not q.is_cuda:
        raise NotImplementedError("Could not run 'flash_attn::_flash_attn_forward' with arguments from the CPU backend")
    if q.dtype not in (torch.float16, torch.bfloat16):
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    attend = torch.nn.functional.scaled_dot_product_attention
    causal = causal and q.shape[2] > 1
    return attend(q, k, v, None, dropout_p, causal, scale=softmax_scale, enable_gqa=True).transpose(1, 2).contiguous()


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    **_: Any,
) -> Tensor:
    spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    documents = ((q[None, a:b], k[None, c:d], v[None, c:d]) for (a, b), (c, d) in spans)
    return torch.cat([flash_attn_func(*document, dropout_p, softmax_scale, causal)[0] for document in documents])
