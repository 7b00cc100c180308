"""Distinguishes library code, whose behaviour is known, from custom code, whose behaviour is not."""

import functools
import inspect
import sys
from collections.abc import Collection, Iterator, Mapping
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from trainguard.compat.generated_code import globals_of, has_local_kernel, package_of

# These put kernels, quantized layers or code of their own into a model.
KERNEL_LIBRARIES = frozenset[str]().union(
    ("kernels", "liger_kernel", "flash_attn", "flash_attn_interface", "xformers", "triton", "cut_cross_entropy"),
    ("causal_conv1d", "mamba_ssm", "fla", "bitsandbytes", "gptqmodel", "awq", "hqq", "compressed_tensors"),
    ("unsloth", "unsloth_zoo"),
)
LIBRARIES = KERNEL_LIBRARIES | {"transformers", "trl", "peft", "accelerate", "datasets", "deepspeed", "torchdata"}
# Trainer builds optimizers of these packages for `optim=`. None of them skips or repairs a gradient.
_OPTIMIZER_LIBRARIES = LIBRARIES.union(
    ("apex", "apollo_torch", "galore_torch", "grokadamw", "lomo_optim", "optimi", "schedulefree"),
    ("torch_npu", "torch_xla", "torchao", "torchdistx"),
)
_BASE_PACKAGES = frozenset({"torch", "typing_extensions", "trainguard", *sys.stdlib_module_names})
_MAX_WRAPPERS = 16


def is_user_defined(code: Any, libraries: Collection[str] = LIBRARIES) -> bool:
    """Whether a function or any of its decorators, a class, or an object's class is defined outside the libraries."""
    waiting = [code]
    for _ in range(_MAX_WRAPPERS):
        code = waiting.pop()
        if isinstance(code, MethodType):
            waiting.append(code.__func__)
            continue
        if not is_library_module(_namespace(code), libraries):
            return True
        inner = getattr(code, "__wrapped__", None), code.func if isinstance(code, functools.partial) else None
        waiting.extend(each for each in inner if each is not None)
        if not waiting:
            return False
    return True


def is_library_module(namespace: Mapping[str, Any], libraries: Collection[str] = LIBRARIES) -> bool:
    """For the globals of a module, a function or a frame."""
    package = str(namespace.get("__name__")).partition(".")[0]
    is_known = package in _BASE_PACKAGES or (package in libraries and package != "kernels")
    return is_known or package_of(namespace) in libraries


def package_of_function(function: Any) -> str:
    """The package that defines the function itself, ignoring its decorators."""
    function = inspect.unwrap(function)
    return package_of(_namespace(getattr(function, "__func__", function)))


def _namespace(code: Any) -> Mapping[str, Any]:
    # `functools.wraps` copies `__module__`, so a patch would pass for the function that it replaces.
    if isinstance(code, FunctionType):
        return globals_of(code)
    name = (code if isinstance(code, type) else type(code)).__module__
    return getattr(sys.modules.get(name), "__dict__", {"__name__": name})


def user_method(owner: Any, *names: str, libraries: Collection[str] = LIBRARIES) -> Any | None:
    """The first of these methods that is defined outside the libraries."""
    methods = (getattr(owner, name, None) for name in names)
    return next((method for method in methods if method is not None and is_user_defined(method, libraries)), None)


def user_callback(trainer: Any, *events: str, libraries: Collection[str] = LIBRARIES) -> Any | None:
    """The first handler of these events that the user wrote."""
    handlers = (user_method(callback, *events, libraries=libraries) for callback in trainer.callback_handler.callbacks)
    return next(filter(None, handlers), None)


def user_model_code(model: nn.Module) -> Any | None:
    """The first custom code that a forward pass runs: in a module, a hook, a kernel or an attention function."""
    for module in model.modules():
        for part in (module, *vars(module).get("_kernel_funcs", {}).values()):
            if code := part.forward if has_local_kernel(part) else user_method(part, "forward"):
                return code
        if code := next(filter(is_user_defined, _code_around_forward(module)), None) or user_loss_function(module):
            return code
    return None


def user_loss_function(module: nn.Module) -> Any | None:
    """What the user has put in place of a Transformers model's `loss_function`, whose getter may log a warning."""
    if (declared := getattr(type(module), "loss_function", None)) is None:
        return None
    losses = getattr(sys.modules.get("transformers.loss.loss_utils"), "LOSS_MAPPING", {})
    chosen = getattr(module, "_loss_function", None) or losses.get(getattr(module, "loss_type", None))
    return next(filter(is_user_defined, (getattr(declared, "fget", declared), chosen)), None)


def _code_around_forward(module: nn.Module) -> Iterator[Any]:
    """What runs when a module is called, besides its `forward`."""
    yield from (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    attributes = vars(module)
    if (hook := attributes.get("_hf_hook")) is not None:  # Accelerate's, for a `device_map`.
        yield attributes.get("_old_forward")
        for each in getattr(hook, "hooks", (hook,)):
            yield from (getattr(each, name, None) for name in ("pre_forward", "post_forward"))
    attention = getattr(attributes.get("config"), "_attn_implementation", None)
    if isinstance(attention, str) and (modeling := sys.modules.get("transformers.modeling_utils")):
        yield modeling.ALL_ATTENTION_FUNCTIONS.get(attention)


def is_library_model(model: nn.Module) -> bool:
    return user_model_code(model) is None


def user_optimizer_code(optimizer: Any) -> Any | None:
    """A custom `step` or step hook, in the optimizer or in one that it wraps."""
    while optimizer is not None:
        attributes = getattr(optimizer, "__dict__", {})
        hooks = [
            hook for when in ("pre", "post") for hook in attributes.get(f"_optimizer_step_{when}_hooks", {}).values()
        ]
        step = user_method(optimizer, "step", libraries=_OPTIMIZER_LIBRARIES)
        if code := step or next(filter(is_user_defined, hooks), None):
            return code
        optimizer = attributes.get("optimizer")
    return None
