"""Where the guard hooks into a hand-written training loop (torch 2.6 to 2.13)."""

from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from typing import Any

import torch
from torch import nn

from trainguard.compat.ownership import is_user_defined
from trainguard.compat.patcher import Patcher
from trainguard.compat.torch_.tensors import SWITCHES_COMPILER

Around = Callable[..., Any]


def wrap_model_call(patcher: Patcher, model: nn.Module, around: Around) -> None:
    """Outside the model's hooks. Forward hooks would not receive an exception, nor be able to skip the call."""
    patcher.wrap(model, "_call_impl", around)


def wrap_compiled_call(patcher: Patcher, model: nn.Module, around: Around) -> None:
    """Of a model on which `compile` was called."""
    patcher.wrap(model, "_compiled_call_impl", around)


def wrap_model_forward(patcher: Patcher, model: nn.Module, around: Around) -> None:
    patcher.wrap(model, "forward", around)


def wrap_tensor_backward(patcher: Patcher, around: Around) -> None:
    patcher.wrap(torch.Tensor, "backward", around)


def wrap_compile(patcher: Patcher, around: Around) -> None:
    patcher.wrap(torch, "compile", around)


def wrap_compiler_switch(patcher: Patcher, around: Around) -> None:
    """`around(original, callback)` runs when compiled code is entered, and with None when it is left."""
    patcher.wrap(import_module("torch._dynamo.eval_frame"), SWITCHES_COMPILER, around)


def hook_optimizer_step(installed: ExitStack, optimizer: Any, before: Around, after: Around) -> None:
    """Until `installed` is closed. Both have the signature of `Optimizer.register_step_pre_hook`'s hook.

    The public hooks serve torch's own optimizers. Elsewhere they would miscount steps, so `step` is wrapped:
    accelerate's optimizer does not reach them after an fp16 overflow or under DeepSpeed, and a subclass that calls
    `super().step()` may run them twice.
    """
    if type(optimizer).__module__.startswith("torch.optim.") and not is_user_defined(optimizer.step, ()):
        installed.enter_context(optimizer.register_step_pre_hook(before))
        installed.enter_context(optimizer.register_step_post_hook(after))
        return

    def step(original: Around, *args: Any, **kwargs: Any) -> Any:
        if (changed := before(optimizer, (optimizer, *args), kwargs)) is not None:
            args, kwargs = changed[0][1:], changed[1]
        result = original(*args, **kwargs)
        after(optimizer, (optimizer, *args), kwargs)
        return result

    installed.enter_context(Patcher()).wrap(optimizer, "step", step)
