"""Reads head counts from the attention modules. A count is used only if the size of a projection confirms it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from trainguard.checks.layout.facts.heads import Heads
from trainguard.compat import models
from trainguard.compat.ownership import is_user_defined
from trainguard.compat.torch_ import tensor_parallel

_SIZE = ("head_dim", "attention_head_size", "head_size")
_QUERY = ("num_heads", "n_heads", "n_head", "num_attention_heads")
_KEY_VALUE = ("num_key_value_heads", "num_kv_heads", "n_kv_heads")


def read_heads(model: nn.Module, planned_size: int = 1) -> Iterator[Heads]:
    """One fact for each distinct head configuration, at the first module that has it."""
    base = models.without_adapters(model)
    seen = set()
    for path, module in base.named_modules():
        if (heads := _read(base, path, module, planned_size)) and (key := replace(heads, module="")) not in seen:
            seen.add(key)
            yield replace(heads, library=not is_user_defined(module.forward))


def _read(model: nn.Module, path: str, module: nn.Module, planned_size: int) -> Heads | None:
    if (size := _count(_SIZE, vars(module))) is None:
        return None
    settings = vars(module), getattr(vars(module).get("config"), "__dict__", {})
    if (query := _count(_QUERY, *settings)) is None:
        return None
    key_value = _count(_KEY_VALUE, *settings) or query
    children = {name: models.active_layer(child) for name, child in module.named_children()}
    layers = {f"{path}.{name}".lstrip("."): layer for name, layer in children.items() if isinstance(layer, nn.Linear)}

    def shards(heads: int) -> list[int]:
        return [
            tensor_parallel.output_shards(layer) or tensor_parallel.planned_shards(model, name, planned_size)
            for name, layer in layers.items()
            if layer.out_features == heads * size
        ]

    query_shards, key_value_shards = shards(query), shards(key_value)
    if query_shards:
        if len(key_value_shards) < 2:
            return Heads(path or "the model", query, query, max(query_shards))
        return Heads(path or "the model", query, key_value, max(query_shards), max(key_value_shards))
    width = next((layer.in_features for layer in layers.values()), 0)
    if size == width // query and all(layer.out_features % width == 0 for layer in layers.values()):
        return Heads(path or "the model", query, query, width=width)
    return None


def _count(names: tuple[str, ...], *sources: dict[str, Any]) -> int | None:
    values = (source.get(name) for source in sources for name in names)
    return next((value for value in values if type(value) is int and value > 0), None)
