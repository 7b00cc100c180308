"""Private parts of torch that a dry run of the model needs, as of 2.6 to 2.13."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from trainguard.compat.patcher import Patcher
from trainguard.compat.torch_.tensors import compiler_module

_ADDED_LATER = ("torch.", "peft.", "deepspeed.", "accelerate.", "transformers.integrations.")
_QUANTISERS = ("bitsandbytes.", "gptqmodel.", "awq.", "hqq.", "compressed_tensors.")


def set_probing_mode(model: nn.Module) -> None:
    """In a dry run: training mode, but without dropout layers, batch statistics and backward hooks."""
    for module in model.modules():
        module.training = not isinstance(module, _DropoutNd | _BatchNorm)
        module._backward_hooks.clear()
        module._backward_pre_hooks.clear()
        if isinstance(module, _BatchNorm) and module.running_mean is None:
            like = next(model.parameters())
            module.running_mean = like.new_zeros(module.num_features)
            module.running_var = like.new_ones(module.num_features)


def without_compiling() -> AbstractContextManager[Any]:
    return torch.compiler.set_stance("force_eager") if compiler_module() else nullcontext()


@contextmanager
def plain_autograd() -> Iterator[None]:
    """Compiles nothing, and runs reentrant checkpoints as plain calls, because they refuse `torch.autograd.grad`."""
    with Patcher() as patcher, without_compiling(), torch.inference_mode(False), torch.enable_grad():
        plain_call = staticmethod(lambda run, _preserve_rng_state, *args: run(*args))
        patcher.set(torch.utils.checkpoint.CheckpointFunction, "apply", plain_call)
        yield


def architecture_class(module: nn.Module) -> Any:
    """The module's class, without the subclass that `fully_shard` and parametrizations put on top."""
    kind = type(module)
    return next((base for base in kind.__mro__ if not base.__module__.startswith("torch.")), kind)


def architecture_classes(model: nn.Module) -> set[type]:
    """The module classes of the architecture itself, without adapters, quantized layers and wrappers."""
    kinds = set(map(architecture_class, model.modules())) - {object}
    return {kind for kind in kinds if not kind.__module__.startswith((*_ADDED_LATER, *_QUANTISERS))}
