"""Building a model in a dry run, beside one that is sharded or uses a GPU's kernels (transformers 5.27)."""

import sys
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.integrations import deepspeed

from trainguard.compat.patcher import Patcher
from trainguard.compat.transformers_.weightless import needs_kernels


def prepare_for_building(patcher: Patcher) -> None:
    """New modules are not partitioned, and keep their attention implementation whatever the device."""
    patcher.set(deepspeed, "_hf_deepspeed_config_weak_ref", None)
    patcher.wrap(PreTrainedModel, "_check_and_adjust_attn_implementation", _as_requested)


def _as_requested(original: Callable[..., Any], model: Any, implementation: Any, *args: Any, **kwargs: Any) -> Any:
    return implementation if needs_kernels(implementation) else original(model, implementation, *args, **kwargs)


def leave_zero_init() -> None:
    """Permanent, for a forked child. A program may train inside `deepspeed.zero.Init`, which partitions new modules."""
    if (zero := sys.modules.get("deepspeed.runtime.zero.partition_parameters")) is not None:
        zero.shutdown_init_context()


def use_eager_attention(model: nn.Module, *, keep_flash: bool) -> None:
    """Replaces attention kernels. Flex attention's mask is built by the same functions as eager attention's."""
    for config in filter(None, (vars(module).get("config") for module in model.modules())):
        name = getattr(config, "_attn_implementation", None)
        if needs_kernels(name) and not (keep_flash and name != "flex_attention"):
            config._attn_implementation_internal = "eager"
