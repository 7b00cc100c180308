"""The faults that can be planted in any architecture. Each is undone when its `with` block ends."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from transformers import masking_utils

from sweeps import perturb
from sweeps.rewrite import code_replaced, rerouted
from sweeps.tiny import LENGTH, TARGET_LENGTH, Batch


@contextmanager
def _missing_transpose(model: Any, batch: Batch, *, sequence_axis: int) -> Iterator[None]:
    """Where attention swaps the sequence and head axes, it reshapes to the same sizes instead."""
    sites: set[str] = set()
    surveying = True

    def hook(site: str, method: Any, *args: Any, **kwargs: Any) -> Any:
        result, tensor = method(*args, **kwargs), getattr(method, "__self__", None)
        if not isinstance(tensor, torch.Tensor) or tensor.ndim != 4:
            return result
        if not surveying:
            return tensor.reshape(result.shape) if site in sites else result
        is_sequence = [size in (LENGTH, TARGET_LENGTH) for size in tensor.shape]
        if result.shape == tensor.transpose(1, 2).shape and is_sequence == [axis == sequence_axis for axis in range(4)]:
            sites.add(site)
        return result

    with rerouted(model, {"transpose", "permute"}, hook):
        # The places are fixed by one pass, so the fault stays whatever shapes a probe uses.
        perturb.logits(model, batch)
        surveying = False
        yield


@contextmanager
def _dropped_causal_mask(model: Any, batch: Batch) -> Iterator[None]:
    def everything(batch_idx: Any, head_idx: Any, q_idx: Any, kv_idx: Any) -> Any:
        return (kv_idx >= 0) & (q_idx >= 0)

    causal = [part for part in model.modules() if getattr(part, "is_causal", False)]
    for part in causal:
        part.is_causal = False
    try:
        with code_replaced(masking_utils.causal_mask_function, everything.__code__):
            yield
    finally:
        for part in causal:
            part.is_causal = True


@contextmanager
def _ignored_padding_mask(model: Any, batch: Batch) -> Iterator[None]:
    original = type(model).forward

    @functools.wraps(original)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("attention_mask") is not None:
            kwargs["attention_mask"] = torch.ones_like(kwargs["attention_mask"])
        return original(*args, **kwargs)

    with patch.object(type(model), "forward", forward):
        yield


@contextmanager
def _softmax_over_batch(model: Any, batch: Batch) -> Iterator[None]:
    def hook(site: str, method: Any, *args: Any, **kwargs: Any) -> Any:
        scores = args[0] if args and isinstance(args[0], torch.Tensor) else method.__self__
        return scores.softmax(0) if scores.ndim > 2 else method(*args, **kwargs)

    with rerouted(model, {"softmax"}, hook):
        yield


@dataclass(frozen=True)
class Fault:
    plant: Callable[[Any, Batch], AbstractContextManager[None]]
    rule: str
    attention: str | None = None  # None is the architecture's default.


FAULTS = {
    "split without transpose": Fault(functools.partial(_missing_transpose, sequence_axis=1), "reshape-mixes-axes"),
    "merge without transpose": Fault(functools.partial(_missing_transpose, sequence_axis=2), "reshape-mixes-axes"),
    "dropped causal mask": Fault(_dropped_causal_mask, "future-token-leak"),
    "ignored padding mask": Fault(_ignored_padding_mask, "padding-leak"),
    "softmax over the batch": Fault(_softmax_over_batch, "cross-row-leak", attention="eager"),
}
