"""Whose code is it? What the libraries' code will do can be predicted, and what the user's will do cannot."""

import functools
import sys
from collections.abc import Collection
from types import FunctionType, MethodType
from typing import Any

from torch import nn

LIBRARIES = frozenset(
    {
        "transformers",
        "trl",
        "peft",
        "accelerate",
        "datasets",
        "bitsandbytes",
        "deepspeed",
        "liger_kernel",
        "torchdata",
        "kernels",
    }
)
# Trainer builds optimizers of these packages for `optim=`. None of them skips or repairs a gradient.
_OPTIMIZER_LIBRARIES = LIBRARIES.union(
    ("apex", "apollo_torch", "galore_torch", "grokadamw", "lomo_optim", "optimi", "schedulefree"),
    ("torch_npu", "torch_xla", "torchao", "torchdistx"),
)
_ALWAYS = frozenset({"torch", "typing_extensions", "trainguard", *sys.stdlib_module_names})
_MAX_WRAPPERS = 16


def is_user_defined(code: Any, libraries: Collection[str] = LIBRARIES) -> bool:
    """For a function with all its decorators, a class, or an object, which stands for its class."""
    for _ in range(_MAX_WRAPPERS):
        if isinstance(code, MethodType):
            code = code.__func__
            continue
        # `functools.wraps` copies `__module__`, so a patch would pass for the function that it replaces.
        if isinstance(code, FunctionType):
            module = code.__globals__.get("__name__")
        else:
            module = (code if isinstance(code, type) else type(code)).__module__
        package = str(module).partition(".")[0]
        if package not in _ALWAYS and package not in libraries:
            return True
        inner = getattr(code, "__wrapped__", None)
        if (code := code.func if inner is None and isinstance(code, functools.partial) else inner) is None:
            return False
    return True


def user_method(owner: Any, *names: str, libraries: Collection[str] = LIBRARIES) -> Any | None:
    """The first of these methods that is defined outside the libraries."""
    methods = (getattr(owner, name, None) for name in names)
    return next((method for method in methods if method is not None and is_user_defined(method, libraries)), None)


def user_callback(trainer: Any, *events: str, libraries: Collection[str] = LIBRARIES) -> Any | None:
    """The first handler of these events that the user wrote."""
    handlers = (user_method(callback, *events, libraries=libraries) for callback in trainer.callback_handler.callbacks)
    return next(filter(None, handlers), None)


def user_model_code(model: nn.Module) -> Any | None:
    """The first code of the user's that a forward pass runs, in a module or in a hook."""
    for module in model.modules():
        hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        if code := user_method(module, "forward") or next(filter(is_user_defined, hooks), None):
            return code
    return None


def is_library_model(model: nn.Module) -> bool:
    return user_model_code(model) is None


def user_optimizer_code(optimizer: Any) -> Any | None:
    """A `step` or a step hook of the user's, in the optimizer or in one that it wraps."""
    while optimizer is not None:
        own = getattr(optimizer, "__dict__", {})
        hooks = [hook for when in ("pre", "post") for hook in own.get(f"_optimizer_step_{when}_hooks", {}).values()]
        step = user_method(optimizer, "step", libraries=_OPTIMIZER_LIBRARIES)
        if code := step or next(filter(is_user_defined, hooks), None):
            return code
        optimizer = own.get("optimizer")
    return None
