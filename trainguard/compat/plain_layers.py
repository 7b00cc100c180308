"""Permanently changes a model in a forked child, so that one process can run it on the CPU.

As of kernels 0.19, accelerate 1.x, bitsandbytes 0.51, DeepSpeed 0.20, liger-kernel 0.8 and Unsloth 2026.10.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from accelerate.hooks import ModelHook
from torch import nn

from trainguard.compat.generated_code import has_local_kernel
from trainguard.compat.models import full_shape, is_dtensor, without_adapters
from trainguard.compat.ownership import is_user_defined
from trainguard.compat.replaced_code import is_replacement, may_be_replaced
from trainguard.compat.torch_.probing import architecture_class

_SHARDERS = ("torch.distributed.", "deepspeed.")
_QUANTIZERS = ("bitsandbytes.", "transformers.integrations.")
_WRAPPED = (".base_layer", ".original_module", "._checkpoint_wrapped_module", "._orig_mod")


def remove_device_code(model: nn.Module) -> None:
    """Removes Hub kernels, and the hooks that move tensors between devices or gather shards."""
    for module in model.modules():
        state = vars(module)
        if state.get("_use_kernels"):
            state["_use_kernels"] = False  # `train` and `eval` would choose kernels again, and ask the device for that.
        if (hook := state.get("_hf_hook")) is not None and not any(
            map(is_user_defined, getattr(hook, "hooks", [hook]))
        ):
            state["_hf_hook"] = ModelHook()
        for part in (module, *state.get("_kernel_funcs", {}).values()):
            name = "_old_forward" if "_hf_hook" in vars(part) else "forward"
            if "_kernel_repo" in vars(part) and not (has_local_kernel(part) or is_user_defined(getattr(part, name))):
                vars(part)[name] = MethodType(type(part).forward, part)
        _remove_hooks(module, lambda hook: str(getattr(hook, "__module__", "")).startswith(_SHARDERS))


def _remove_hooks(module: nn.Module, is_chosen: Callable[[Any], bool]) -> None:
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if is_chosen(hook)]:
            del hooks[key]


def has_whole_layers(model: nn.Module) -> bool:
    """Whether each module has its parameters and knows their full shapes, as under FSDP2 and ZeRO-3.

    FSDP 1 joins the parameters into one, and tensor parallelism changes what the layers compute.
    """
    if any((vars(module).get("_tp_size") or 1) > 1 for module in model.modules()):
        return False
    for parameter in model.parameters():
        if not vars(parameter).keys().isdisjoint(("_fsdp_flattened", "_is_flat_param")):
            return False
        if is_dtensor(parameter) and "tp" in (parameter.device_mesh.mesh_dim_names or ()):  # type: ignore[attr-defined]
            return False
    return not any(
        "_fsdp_wrapped_module" in vars(module)["_modules"] for module in model.modules() if _is_eager(module)
    )


def _is_eager(module: nn.Module) -> bool:
    return not isinstance(module, torch.jit.ScriptModule)


def dequantize_shapes(model: nn.Module) -> list[Any]:
    """Quantized linear layers get weights of their full shape, without values. Returns the weights that they had."""
    layers: list[Any] = list(filter(_is_quantized, model.modules()))
    had = [layer.weight for layer in layers]
    for layer in layers:
        weight = torch.empty(layer.out_features, layer.in_features, device="meta")
        layer._parameters["weight"] = nn.Parameter(weight, requires_grad=False)
        vars(layer)["forward"] = partial(_linear, layer)
    return had


def parameter_count(model: nn.Module) -> int:
    """With the full shapes of sharded and quantized layers."""
    sizes = {p: torch.Size(full_shape(p)).numel() for p in model.parameters() if not nn.parameter.is_lazy(p)}
    layers: list[Any] = list(filter(_is_quantized, model.modules()))
    return sum((sizes | {layer.weight: layer.out_features * layer.in_features for layer in layers}).values())


def _is_quantized(module: nn.Module) -> bool:
    if not isinstance(module, nn.Linear) or not type(module).__module__.startswith(_QUANTIZERS):
        return False
    return type(module.weight) is not nn.Parameter or module.weight.element_size() == 1 or is_dtensor(module.weight)


def _linear(layer: nn.Linear, x: torch.Tensor) -> torch.Tensor:
    """Like a quantized layer, it returns the dtype of its input."""
    return nn.functional.linear(x, layer.weight.to(x.dtype), None if layer.bias is None else layer.bias.to(x.dtype))


def has_replaced_attention(model: nn.Module) -> bool:
    """Whether Unsloth's or Liger's code decides, inside a layer, what is done with the attention mask."""
    layers = [part for part in without_adapters(model).modules() if not hasattr(part, "base_model_prefix")]
    forwards = [layer.forward for layer in layers if may_be_replaced() and _is_eager(layer)]
    return any(is_replacement(each) and "attention_mask" in inspect.signature(each).parameters for each in forwards)


def restore_layers(model: nn.Module, build_plain: Callable[[], nn.Module]) -> list[Any]:
    """Removes Liger's and Unsloth's code from the modules, after `restore_code`. Returns what it has replaced.

    `build_plain` builds the model from its config, which shows the original class of each replaced module.
    """
    if not may_be_replaced():
        return []
    had, base = [], without_adapters(model)
    foreign = {path: module for path, module in base.named_modules() if is_replacement(architecture_class(module))}
    plain = dict(build_plain().named_modules()) if foreign else {}
    for path, module in foreign.items():
        for part in _WRAPPED:
            path = path.replace(part, "")
        if (original := plain.get(path)) is not None:
            had.append(dict(module._buffers))
            module.__class__ = type(original)
            vars(module).update(vars(original) | vars(module))
            module._buffers.update(original._buffers)
            module._modules.update(original._modules | module._modules)
    for module in filter(_is_eager, model.modules()):
        state = vars(module)
        for name in state.keys() & {"forward", "_old_forward"}:
            state[name] = _without_replacement(state[name], module)
        _remove_hooks(module, is_replacement)
        if is_replacement(state.get("_gradient_checkpointing_func")):
            state["_gradient_checkpointing_func"] = lambda run, *args, **kwargs: run(*args, **kwargs)
        if is_replacement(state.get("_loss_function")):
            del state["_loss_function"]
    return had


def _without_replacement(code: Any, module: nn.Module, depth: int = 8) -> Any:
    """The wrappers of other libraries stay, such as Accelerate's autocast and TRL's fused head."""
    if not depth or not is_replacement(code) or isinstance(code, nn.Module):
        return code
    if isinstance(code, MethodType):
        return MethodType(_without_replacement(code.__func__, module, depth - 1), code.__self__)
    if isinstance(code, partial):
        return code if _is_wrapper(code.func) else MethodType(type(module).forward, module)
    if not _is_wrapper(code):
        return type(module).forward
    if isinstance(code, FunctionType):
        for cell in code.__closure__ or ():
            with suppress(ValueError):  # It is empty.
                cell.cell_contents = _without_replacement(cell.cell_contents, module, depth - 1)
    else:
        vars(code).update({name: _without_replacement(it, module, depth - 1) for name, it in vars(code).items()})
    return code


def _is_wrapper(code: Any) -> bool:
    name = code.__globals__.get("__name__") if isinstance(code, FunctionType) else type(code).__module__
    return str(name).partition(".")[0] in ("torch", "accelerate", "trl")
