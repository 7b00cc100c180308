"""Questions about one tensor's strides."""

from collections.abc import Sequence

import torch

from trainguard.facts import strides


def explain_view(tensor: torch.Tensor, shape: Sequence[int] | int) -> str | None:
    """`None` if `tensor.view(shape)` is legal, else the explanation. Never copies."""
    target = (shape,) if isinstance(shape, int) else tuple(map(int, shape))
    reason = strides.explain(tensor.shape, tensor.stride(), target)
    if reason is None or strides.resolve_shape(tensor.numel(), target) is None:
        return reason
    return f"{reason}. Use .reshape(...), or call .contiguous() first."
