"""Switches a model to a custom attention function (transformers 4.57 to 5.27). Only for a forked child."""

from collections.abc import Callable
from typing import Any

from torch import nn

_NAME = "trainguard_fused"


def use_attention_function(model: nn.Module, attend: Callable[..., Any]) -> None:
    """Transformers builds no square mask for an attention function that it does not know."""
    from transformers import AttentionInterface

    AttentionInterface.register(_NAME, attend)
    for part in model.modules():
        if getattr(part, "_supports_attention_backend", False):
            part.config._attn_implementation_internal = _NAME  # type: ignore[union-attr]
