"""Flash attention in plain torch, for a dry run (transformers 4.57 to 5.27, flash-attn 2).

Only the two kernels are replaced. Transformers' own code above them still decides, from the mask, the positions and
`cu_seq_lens`, which tokens belong together, so document boundaries are respected or ignored as in the real run.
"""

import sys
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import modeling_flash_attention_utils as flash_utils
from transformers.integrations import flash_attention

from trainguard.compat.patcher import Patcher


def use_plain_flash_attention(model: nn.Module, patcher: Patcher) -> None:
    """Also where the model's own code calls flash-attn's functions."""
    patcher.wrap(flash_utils, "lazy_import_flash_attention", _with_plain_kernels)
    if hasattr(flash_attention, "get_target_dtype"):  # It looks for a half precision to cast to, and may find none.
        patcher.set(flash_attention, "get_target_dtype", lambda *_: None)
    if (package := sys.modules.get("flash_attn")) is None:
        return
    kernels = {"flash_attn_func": _attention, "flash_attn_varlen_func": _attention_by_document}
    plain = {id(vars(package)[name]): function for name, function in kernels.items() if name in vars(package)}
    names = {kind.__module__ for module in model.modules() for kind in type(module).__mro__}
    for owner in filter(None, map(sys.modules.get, {*names, "flash_attn"})):
        patcher.update(owner, {name: plain[id(value)] for name, value in vars(owner).items() if id(value) in plain})


def _with_plain_kernels(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    (_, _, *for_generation, _, _), options = original(*args, **kwargs)
    padding = flash_utils._pad_input, flash_utils._unpad_input
    return (_attention, _attention_by_document, *for_generation, *padding), options


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int | None, int | None] = (-1, -1),
    softcap: float | None = None,
    **options: Any,
) -> Tensor:
    """The tensors are (rows, tokens, heads, features). The last query is aligned with the last key."""
    heads = q.shape[2]
    keys, values = (each.repeat_interleave(heads // each.shape[2], 2) for each in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, keys).float() * (softmax_scale or q.shape[3] ** -0.5)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    ahead = torch.arange(k.shape[1]) - torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None]
    left, right = (k.shape[1] if size is None or size < 0 else size for size in window_size)
    scores = scores.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -torch.inf)
    if (sinks := options.get("s_aux", options.get("learnable_sink"))) is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(*scores.shape[:3], 1)], -1)
    weights = scores.softmax(-1)[..., : k.shape[1]].to(v.dtype)
    return torch.einsum("bhqk,bkhd->bqhd", weights, values).to(q.dtype).contiguous()


def _attention_by_document(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    *args: Any,
    **options: Any,
) -> Tensor:
    """The tensors are (tokens, heads, features)."""
    spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    documents = ((q[None, a:b], k[None, c:d], v[None, c:d]) for (a, b), (c, d) in spans)
    return torch.cat([_attention(*document, *args, **options)[0] for document in documents])
