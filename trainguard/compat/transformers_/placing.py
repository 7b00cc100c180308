"""Where `from_pretrained` puts a model, and which hub kernels it gives it (transformers 4.57 to 5.27, trl to 1.20)."""

import inspect
import os
import traceback
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

import accelerate.utils
import transformers
from torch import nn
from transformers import PreTrainedModel

from trainguard.checks.run.facts.memory import LoadOptions

_TRL_LOADER = "create_model_from_path"


def note_loading(model: nn.Module, given: Mapping[str, Any]) -> None:
    """Call it within a checked script's `from_pretrained`, with the arguments that the script has given."""
    by_trl = any(frame.f_code.co_name == _TRL_LOADER for frame, _ in traceback.walk_stack(inspect.currentframe()))
    options = LoadOptions(given.get("device_map"), given.get("max_memory"), given.get("use_kernels"), by_trl)
    vars(model)["_trainguard_loading"] = options


def keep_loading(model: nn.Module) -> None:
    """Call it before the model's kernels are taken out."""
    vars(model)["_trainguard_loading"] = loading_of(model)


def loading_of(model: nn.Module) -> LoadOptions:
    """As a checked script has asked for it, or else as the model is."""
    parts = [vars(part) for part in model.modules() if isinstance(part, PreTrainedModel) or part is model]
    if noted := next(filter(None, (part.get("_trainguard_loading") for part in parts)), None):
        return noted
    has_kernels = any(part.get("_use_kernels") for part in parts)
    for prefix, part in model.named_modules():
        if placed := vars(part).get("hf_device_map"):
            return LoadOptions(placed, use_kernels=has_kernels, prefix=prefix)
    return LoadOptions(use_kernels=has_kernels)


def trl_spreads_by_default() -> bool:
    loader = getattr(import_module("trl.trainer.utils"), _TRL_LOADER, None)
    return loader is not None and "device_map" in loader.__code__.co_consts


def has_hub_kernels(options: LoadOptions) -> bool:
    if os.environ.get("USE_HUB_KERNELS", "YES").upper() not in ("1", "ON", "YES", "TRUE"):
        return False
    if options.use_kernels is None:
        with suppress(OSError, TypeError):  # The release in which they became the default is not known.
            return '"use_kernels", None' in inspect.getsource(PreTrainedModel.from_pretrained)
    return bool(options.use_kernels)


def hub_layer_name(module: Any) -> str | None:
    """The name under which `kernels` replaces it. Without that package no class has one."""
    name = getattr(type(module), "kernel_layer_name", None)
    return name if name and getattr(module, "kernel_condition", bool)(module) else None


def hub_function_names(module: nn.Module) -> list[str]:
    return list(filter(None, map(hub_layer_name, vars(module).get("_kernel_funcs", {}).values())))


def infer_device_map(model: Any, strategy: str, max_memory: dict[Any, Any]) -> dict[str, Any]:
    """Transformers 5 has its own copies of accelerate's functions. `max_memory` keeps them from asking a device."""
    own = import_module(f"{transformers.__name__}.integrations.accelerate")
    source: Any = own if hasattr(own, "infer_auto_device_map") else accelerate.utils
    whole = list(getattr(model, "_no_split_modules", None) or ())
    if strategy != "sequential":
        max_memory = source.get_balanced_memory(model, max_memory, whole, low_zero=strategy == "balanced_low_0")
    return source.infer_auto_device_map(model, max_memory, whole)
