"""A small model of the same class as the user's, for when the real one has no weights or cannot be run by one rank.

It has few, narrow layers and random float32 weights. It keeps `is_causal`, but no adapters and no hooks or methods that
were patched onto the instance. A model with custom layers or hooks keeps them if it has at most `MAX_PARAMETERS`, and
only gets random weights. A larger one with a module that its config does not rebuild has no tiny model.
"""

import copy
from contextlib import suppress
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn

from trainguard.compat.models import full_shape, is_sharded, without_adapters
from trainguard.compat.patcher import Patcher
from trainguard.compat.replaced_code import is_replacement, original_class, restore_code
from trainguard.compat.torch_.probing import architecture_class, architecture_classes
from trainguard.compat.transformers_.building import prepare_for_building
from trainguard.isolation.dry_run import Unavailable, UserCodeError, internal_code, user_code
from trainguard.probes.fake_weights import replace_tensors

MAX_PARAMETERS = 80_000_000

_HEADS = ("num_attention_heads", "encoder_attention_heads", "decoder_attention_heads", "num_heads")
_DEPTHS = ("num_hidden_layers", "encoder_layers", "decoder_layers", "num_decoder_layers", "num_layers", "depth")
_WIDTHS = ("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner", "d_ff", "hidden_dim", "intermediate_size_mlp")
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")


def tiny_model(model: nn.Module, device: torch.device) -> nn.Module:
    """The same classes, vocabulary and attention implementation, with few and narrow layers and random weights.

    All its parts have one dtype, to which its inputs are cast.
    Raises `Unavailable` if the model is not built from a config, or has modules that its config does not rebuild.
    """
    base = without_adapters(model)
    needed = _class_names(base)
    torch.default_generator.manual_seed(0)
    for head_size, depth in ((16, 2), (16, 8), (None, 2)) if hasattr(getattr(base, "config", None), "to_dict") else ():
        with suppress(UserCodeError):  # A config may refuse these sizes in any way it likes.
            with user_code():
                config = copy.deepcopy(base.config)
            _shrink(config, head_size, depth)
            with torch.device("meta"):
                outline = _built_like(base, config)
            if needed <= _class_names(outline) and sum(p.numel() for p in outline.parameters()) <= MAX_PARAMETERS:
                tiny = _built_like(base, config).to(device)
                _copy_switches(base, tiny)
                tiny.register_forward_pre_hook(internal_code(_cast_inputs), with_kwargs=True)
                return tiny
    raise Unavailable("its weights are sharded, absent or too large, and no tiny model of its classes can be built")


def outline_of(model: nn.Module) -> nn.Module:
    """The model as its config describes it, with buffers but without weights."""
    base = without_adapters(model)
    if not hasattr(getattr(base, "config", None), "to_dict"):
        raise Unavailable("it has layers that run only on an accelerator")
    with init_empty_weights(include_buffers=False):
        return _built_like(base, base.config)


def randomize(model: nn.Module) -> list[torch.Tensor]:
    """Gives a small model random weights instead of those that cannot be read. Returns the old tensors."""
    torch.default_generator.manual_seed(0)

    def random(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, nn.Parameter):
            return tensor
        noise = torch.randn(shape := full_shape(tensor))
        values = noise * max(shape[-1], 1) ** -0.5 if len(shape) > 1 else 0.5 + 0.1 * noise
        return nn.Parameter(values.to(tensor.dtype), tensor.requires_grad)

    return replace_tensors(model, random)


def _built_like(base: nn.Module, config: Any) -> nn.Module:
    with Patcher() as patcher:
        restore_code(base, patcher)
        prepare_for_building(patcher)
        kind = original_class(architecture_class(base), base)
        with user_code():
            return kind(copy.deepcopy(config))


def _cast_inputs(tiny: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Images and audio come in the dtype of the real weights, or rely on an autocast that the tiny model lacks."""

    def cast(value: Any) -> Any:
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value.to(torch.get_default_dtype()) if is_float else value

    return tuple(map(cast, args)), {name: cast(value) for name, value in kwargs.items()}


def _class_names(model: nn.Module) -> set[tuple[str, str]]:
    """By name, as a class that Liger had replaced is defined again."""
    return {(kind.__module__, kind.__qualname__) for kind in architecture_classes(model) if not is_replacement(kind)}


def _copy_switches(base: nn.Module, tiny: nn.Module) -> None:
    """Copy the attributes that decide which tokens attend to which, and that are not in the config."""
    real = dict(base.named_modules())
    # A cache would hide document boundaries from the model, and these runs train without one.
    uncached = is_sharded(base) or any(vars(module).get("gradient_checkpointing") is True for module in real.values())
    for path, module in tiny.named_modules():
        if path in real and "is_causal" in vars(real[path]):
            vars(module)["is_causal"] = real[path].is_causal
        if uncached and getattr(vars(module).get("config"), "use_cache", False):
            _change(module.config, "use_cache", False)


def _shrink(config: Any, head_size: int | None, depth: int) -> None:
    """A `head_size` of None keeps the model's."""
    for part in vars(config).values():
        if hasattr(part, "to_dict") and hasattr(part, "model_type"):
            _shrink(part, head_size, depth)
    # A part that is built from a sub-config takes the dtype that it names, and the rest takes the default.
    if _setting(config, "dtype") is not None:
        _change(config, "dtype", torch.get_default_dtype())

    def size(name: str) -> int:
        value = _setting(config, name)
        return value if type(value) is int else 0

    def cap(name: str, limit: int) -> None:
        if size(name) > limit and not isinstance(getattr(type(config), name, None), property):
            _change(config, name, limit)

    if (heads := next(filter(None, map(size, _HEADS)), 0)) and size("hidden_size"):
        if head_size is None or _divides_its_heads(config):
            head_size = size("head_dim") or size("hidden_size") // heads
        groups = size("num_key_value_heads")
        cap("num_key_value_heads", 4 if groups == heads else 2 if heads >= 4 else groups)
        for name in _HEADS:
            cap(name, 4)
        for name in ("head_dim", "d_kv", "rotary_dim"):
            cap(name, head_size)
        cap("hidden_size", min(heads, 4) * head_size)
    for name in {*_WIDTHS, *(name for name in vars(config) if name.endswith(("_intermediate_size", "_ffn_dim")))}:
        cap(name, 64)
    for name in _EXPERTS:
        cap(name, max(8, size("num_experts_per_tok"), 2 * size("n_group")))
    layers = size("num_hidden_layers")
    for name, value in list(vars(config).items()):
        if isinstance(value, list | tuple) and len(value) == layers > depth and "layer" in name:
            _change(config, name, value[:depth])
    for name in _DEPTHS:
        cap(name, depth)


def _divides_its_heads(config: Any) -> bool:
    """Whether other settings give sizes for the parts of a head, which would no longer add up."""
    rope = _setting(config, "rope_parameters") or _setting(config, "rope_scaling") or {}
    return _setting(config, "qk_rope_head_dim") is not None or any(isinstance(part, list) for part in rope.values())


def _setting(config: Any, name: str) -> Any:
    with user_code():
        return getattr(config, name, None)


def _change(config: Any, name: str, value: Any) -> None:
    with user_code():
        setattr(config, name, value)
