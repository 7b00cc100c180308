"""Compares a model with a checkpoint's safetensors headers. No tensor is read."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from trainguard.compat.models import full_shape, unwrapped
from trainguard.compat.transformers_.saving import is_condensed, memory_of, never_saved, saved_adapters, stored_name
from trainguard.inspection.source import describe

_NO_WEIGHTS = ("training_args", "optimizer", "scheduler", "scaler", "rng_state")


@dataclass
class Headers:
    sizes: dict[str, int] = field(default_factory=dict)
    """The number of elements of each stored tensor."""
    damage: str | None = None
    other_formats: bool = False
    """Weights may also be in files that have no header to read."""


def read_headers(folder: Path) -> Headers | None:
    """None if the weights are not in safetensors files."""
    files = {*folder.glob("*.safetensors"), *folder.glob("*/*.safetensors")}
    headers = Headers()
    headers.other_formats = any(
        path.suffix in (".bin", ".pt", ".pth", ".ckpt", ".distcp") and not path.name.startswith(_NO_WEIGHTS)
        for path in (*folder.glob("*"), *folder.glob("*/*"))
    )
    path = folder
    try:
        for path in folder.glob("*.safetensors.index.json"):
            files |= {folder / name for name in json.loads(path.read_bytes())["weight_map"].values()}
        for path in sorted(files):
            with safe_open(path, framework="numpy") as file:
                for name in file.keys():  # noqa: SIM118 (it is no mapping)
                    headers.sizes[name] = prod(file.get_slice(name).get_shape())
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        headers.damage = f"{path.name} ({describe(error)})"
    return None if headers.other_formats and not files else headers


@dataclass(frozen=True)
class Comparison:
    trained: int
    missing: tuple[str, ...]
    empty: tuple[str, ...]


def compare(model: Any, optimizer: Any | None, headers: Headers, *, renames: bool = True) -> Comparison:
    """With `renames`, stored tensors of unknown name stand in for absent ones if they are large enough together."""
    model = unwrapped(model)
    adapters = saved_adapters(model)
    stored = {stored_name(name, adapters): size for name, size in headers.sizes.items()}
    names: dict[Any, list[str]] = defaultdict(list)
    sizes, trainable, held = {}, {}, set()
    in_optimizer = {id(p) for group in getattr(optimizer, "param_groups", ()) for p in group["params"]}
    for name, tensor in (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)):
        key, short = memory_of(tensor), stored_name(name, adapters)
        names[key].append(short)
        sizes[short] = 0 if is_condensed(short, adapters) else prod(full_shape(tensor))
        if tensor.requires_grad and sizes[short] and name not in never_saved(model):
            trainable[key] = short
            held |= {key} if id(tensor) in in_optimizer else set()
    # An optimizer that holds none of them works on flattened or master copies.
    trained = {key: name for key, name in trainable.items() if key in held or not held}
    missing = [name for key, name in trained.items() if not any(alias in stored for alias in names[key])]
    unknown = sum(size for name, size in stored.items() if name not in sizes)
    if renames and unknown >= sum(sizes[name] for name in missing):
        missing = []
    empty = [name for name, size in stored.items() if size == 0 and sizes.get(name)]
    return Comparison(len(trained), tuple(missing), tuple(empty))
