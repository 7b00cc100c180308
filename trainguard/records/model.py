"""Reads a model's precision and config values, without calling any of the model's code."""

import os
from hashlib import sha256
from pathlib import Path
from typing import Any

from torch import nn

from trainguard.compat import models
from trainguard.compat.peft_ import adapter_configs
from trainguard.compat.shards import is_quantised
from trainguard.records.record import Precision
from trainguard.records.weights import adapter_names

# They differ between a run and a reload, and change no output.
_IGNORED_KEYS = ("_", "name_or_path", "architectures", "use_cache", "dtype", "torch_dtype", "transformers_version")
_LOSS_KEYS = ("problem_type", "loss_type", "label2id", "id2label")
_IGNORED_ADAPTER_KEYS = (
    "inference_mode",
    "base_model_name_or_path",
    "peft_version",
    "auto_mapping",
    "fan_in_fan_out",
)


def precision_of(model: nn.Module, *, mixed: bool = False) -> Precision:
    """On an accelerator, float32 may be computed as TF32, which is as coarse as float16."""
    if is_quantised(model):
        return "quantised"
    coarse = any(p.element_size() < 4 or not p.is_cpu for p in model.parameters())
    return "16-bit" if mixed or coarse else "float32"


def settings_of(model: nn.Module) -> dict[str, Any]:
    found = dict(_scalar_values(vars(models.without_adapters(model)).get("config"), "config."))
    active, _ = adapter_names(model)
    for name, config, _ in adapter_configs(model):
        if name in active[:1]:
            found |= _scalar_values(config, "adapter_config.")
    return found


def source_of(name_or_path: object) -> str:
    """A Hub id stays unchanged. A folder becomes an absolute path."""
    name = str(name_or_path or "")
    return str(Path(name).resolve()) if os.path.isdir(name) else name  # noqa: PTH112 (false for "")


def state_digest(checkpoint: Path) -> str | None:
    state = checkpoint / "trainer_state.json"
    return sha256(state.read_bytes()).hexdigest() if state.is_file() else None


def _scalar_values(config: Any, prefix: str) -> dict[str, Any]:
    found = {}
    for key, value in (config if isinstance(config, dict) else getattr(config, "__dict__", {})).items():
        if not isinstance(key, str) or key.startswith((*_IGNORED_KEYS, *_IGNORED_ADAPTER_KEYS, *_LOSS_KEYS)):
            continue
        if value is None or type(value) in (bool, int, float, str):
            found[prefix + key] = value
        elif (isinstance(value, dict) or hasattr(type(value), "model_type")) and prefix.count(".") < 3:
            found |= _scalar_values(value, f"{prefix}{key}.")
    return found
