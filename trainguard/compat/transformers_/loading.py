"""What `from_pretrained` leaves on a model, from which it shows what was loaded (transformers 5.0 to 5.27)."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import try_to_load_from_cache
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from trainguard.compat import models
from trainguard.compat.optimizers import was_loaded
from trainguard.compat.peft_ import adapter_parts
from trainguard.compat.weight_files import holds_weights

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, Conv1D)
_SHAPES_THE_PASS = re.compile(
    r"_size$|_dim$|layers?$|heads?$|^n_|_act$|activation|rope_theta|_eps|tie_word|sliding_window"
)


class Loaded(NamedTuple):
    source: str
    loaded: int
    """Elements of matrices."""
    fresh: dict[str, nn.Parameter]
    """The matrices of plain layers that have their initial values."""


def read_loading(model: nn.Module) -> Loaded | None:
    """None where no part came from `from_pretrained`, or a copy or a conversion has lost the marks."""
    if (part := _pretrained_part(model)) is None or not any(map(was_loaded, part.parameters())):
        return None
    names, fresh = {id(p): name for name, p in model.named_parameters()}, {}
    head = models.active_layer(models.ask(part, "get_output_embeddings"))  # Resizing replaces it.
    added = adapter_parts(part)
    for module in part.modules():
        is_plain = type(module) in _LAYERS and module is not head and module not in added
        if is_plain and type(weight := module.weight) is nn.Parameter and not was_loaded(weight):
            fresh[names[id(weight)]] = weight
    loaded = sum(p.numel() for p in part.parameters() if was_loaded(p) and p.ndim > 1)
    return Loaded(str(part.name_or_path), loaded, fresh)


def built_from_saved_config(model: nn.Module) -> PreTrainedModel | None:
    """The part that has a saved model's config, in which saving wrote `architectures`, and was not itself loaded."""
    part = _pretrained_part(model)
    is_built = part is not None and part.config.architectures and "_weight_conversions" not in vars(part)
    if part is None or not is_built or any(map(was_loaded, model.parameters())):
        return None
    return None if _has_no_weights(part.name_or_path) else part


def _pretrained_part(model: nn.Module) -> Any:
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def _has_no_weights(source: str) -> bool:
    """A folder that holds only a config is there to train from scratch."""
    return bool(source) and Path(source).is_dir() and not any(map(holds_weights, Path(source).iterdir()))


def saved_config(source: str) -> dict[str, Any]:
    """Reads local files only. Empty if there is none."""
    return saved_json(source, "config.json") or {}


def saved_json(source: str, name: str) -> Any | None:
    try:
        return json.loads(saved_text(source, name) or "")
    except ValueError:
        return None


def saved_text(source: str, name: str, revision: str | None = None) -> str | None:
    """A file of a model's folder, or of the hub's cache. Nothing is downloaded."""
    try:
        local = Path(source, name)
        file: Any = local if local.is_file() else try_to_load_from_cache(source, name, revision=revision)
        return Path(file).read_text(encoding="utf-8")
    except (OSError, ValueError, TypeError):
        return None


def changed_settings(model: nn.Module) -> tuple[str, ...]:
    """Where the config of a model differs from the saved one, in what the model computes."""
    config = _pretrained_part(model).config
    now, saved = config.to_dict(), saved_config(config.name_or_path)
    keys = (key for key in saved if key in now and _SHAPES_THE_PASS.search(key))
    return tuple(key for key in keys if json.loads(json.dumps(now[key], default=str)) != saved[key])
