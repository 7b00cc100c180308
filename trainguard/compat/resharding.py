"""Shards a model again after a forward pass that has no backward pass (torch 2.6 to 2.13, deepspeed 0.20).

FSDP leaves the root's weights gathered for the backward pass, and ZeRO-3 has begun to gather others for it.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from trainguard.compat import models


def entry_module(model: nn.Module) -> nn.Module:
    """The module to call. FSDP 1 gathers in its wrapper, and all others in hooks of the model itself."""
    return next(filter(_is_fsdp1, models.wrappers(model)), models.unwrapped(model))


def can_reshard(model: nn.Module) -> bool:
    return _zero3_optimizer(model) is not None or not any(hasattr(p, "ds_id") for p in model.parameters())


@contextmanager
def resharded_afterwards(model: nn.Module) -> Iterator[None]:
    """All ranks must enter it. `model` has all its wrappers."""
    modules: list[Any] = list(model.modules())
    fsdp2 = [(module, list(map(id, module.parameters()))) for module in modules if _is_fsdp2(module)]
    fsdp1 = [each for each in filter(_is_fsdp1, modules) if each._handle and _is_sharded(each._handle)]
    wrappers = list(filter(_is_fsdp1, modules))
    states = [(each.training_state, each._handle and each._handle._training_state) for each in wrappers]
    try:
        yield
    except Exception:
        # FSDP 1 would stay in its forward state, in which it refuses to save.
        for wrapper, (state, handle_state) in zip(wrappers, states, strict=True):
            wrapper.training_state = state
            if wrapper._handle:
                wrapper._handle._training_state = handle_state
        if fsdp2 and hasattr(root := fsdp2[0][0], "reset_iter_state"):
            root.reset_iter_state()
        raise
    finally:
        for module, before in reversed(fsdp2):
            if list(map(id, module.parameters())) != before:
                module.reshard()
        for wrapper in fsdp1:
            if not _is_sharded(wrapper._handle):
                sys.modules["torch.distributed.fsdp._runtime_utils"]._reshard(wrapper, wrapper._handle, True)
        if (optimizer := _zero3_optimizer(model)) is not None:
            optimizer.checkpoint_event_prologue()  # As DeepSpeed does around a checkpoint.
            optimizer.checkpoint_event_epilogue()


def _is_fsdp1(module: nn.Module) -> bool:
    return "_fsdp_wrapped_module" in module._modules


def _is_fsdp2(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def _is_sharded(handle: Any) -> bool:
    return bool(handle.is_sharded(handle.flat_param))


def _zero3_optimizer(model: nn.Module) -> Any | None:
    engines = (vars(wrapper).get("optimizer") for wrapper in models.wrappers(model))
    return next((each for each in engines if hasattr(type(each), "checkpoint_event_prologue")), None)
