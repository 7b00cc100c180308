"""Reads which tensors a checkpoint contains, and compares them with a model's."""

import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from trainguard.checks.run.facts.continuing import CustomCode
from trainguard.compat.deepspeed_ import parameter_groups
from trainguard.compat.models import full_shape, unwrapped
from trainguard.compat.ownership import user_method
from trainguard.compat.shards import local_shard, local_shard_offset
from trainguard.compat.transformers_ import saving
from trainguard.compat.weight_files import holds_weights
from trainguard.inspection.source import defined_at, describe

Names = tuple[str, ...]


@dataclass
class Headers:
    sizes: dict[str, int] = field(default_factory=dict)
    """The number of elements of each stored tensor."""
    packed: set[str] = field(default_factory=set)
    """The integer tensors, which may pack several values into each element."""
    damage: str | None = None
    other_formats: bool = False
    """Weights may also be in files that have no header to read."""


def read_headers(folder: Path) -> Headers | None:
    """None if the weights are not in safetensors files."""
    files = {*folder.glob("*.safetensors"), *folder.glob("*/*.safetensors")}
    headers = Headers()
    headers.other_formats = any(path.suffix != ".safetensors" for path in weight_files(folder))
    path = folder
    try:
        for path in folder.glob("*.safetensors.index.json"):
            files |= {folder / name for name in json.loads(path.read_bytes())["weight_map"].values()}
        for path in sorted(files):
            with safe_open(path, framework="numpy") as file:
                for name in file.keys():  # noqa: SIM118 (it is not a mapping)
                    headers.sizes[name] = prod(file.get_slice(name).get_shape())
                    if file.get_slice(name).get_dtype().startswith(("I", "U")):
                        headers.packed.add(name)
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        headers.damage = f"{path.name} ({describe(error)})"
    return None if headers.other_formats and not files else headers


def weight_files(folder: Path) -> list[Path]:
    paths = (*folder.glob("*"), *folder.glob("*/*"))
    return list(filter(holds_weights, paths))


def misshapen_tensors(model: Any, folder: Path) -> Names:
    """Resuming fails on these. Only trained tensors count, because a check does not quantize the frozen ones."""
    model, headers = unwrapped(model), read_headers(folder)
    adapters = saving.saved_adapters(model)
    if headers is None or len(adapters) > 1:
        return ()
    stored = {saving.stored_name(key, adapters): n for key, n in headers.sizes.items() if key not in headers.packed}
    trained = {saving.stored_name(name, adapters): p for name, p in model.named_parameters() if p.requires_grad}
    return tuple(
        name
        for name, tensor in trained.items()
        if stored.get(name, 0) not in (0, prod(full_shape(tensor))) and not saving.is_condensed(name, adapters)
    )


def has_weights_of(model: Any, folder: Path) -> bool:
    """Compares only one small trained matrix."""
    model = unwrapped(model)
    adapters = saving.saved_adapters(model)
    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad and len(full_shape(p)) > 1]
    if not trained:
        return False
    name, weight = min(reversed(trained), key=lambda pair: (not pair[0].count("lora_B"), prod(full_shape(pair[1]))))
    if (start := local_shard_offset(weight)) is None:
        return False
    part = local_shard(weight).flatten().cpu()
    with suppress(OSError, SafetensorError):
        for path in folder.glob("*.safetensors"):
            with safe_open(path, framework="pt") as file:
                for key in file.keys():  # noqa: SIM118
                    if saving.stored_name(key, adapters) == saving.stored_name(name, adapters):
                        stored = file.get_tensor(key).flatten()[start : start + len(part)]
                        return bool(stored.any()) and stored.to(part).equal(part)
    return False


def compare_with_model(
    model: Any, optimizer: Any, headers: Headers, *, renames: bool = True
) -> tuple[int, Names, Names]:
    """Returns the number of trained tensors, the missing ones among them, and the stored tensors that are empty.

    With `renames`, stored tensors with unknown names count as the missing ones if together they are at least as large.
    """
    model = unwrapped(model)
    adapters = saving.saved_adapters(model)
    stored = {saving.stored_name(name, adapters): size for name, size in headers.sizes.items()}
    names: dict[Any, list[str]] = defaultdict(list)
    sizes, trainable, held = {}, {}, set()
    in_optimizer = {id(p) for group in parameter_groups(optimizer) for p in group["params"]}
    for name, tensor in (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)):
        key, short = saving.memory_of(tensor), saving.stored_name(name, adapters)
        names[key].append(short)
        sizes[short] = 0 if saving.is_condensed(short, adapters) else prod(full_shape(tensor))
        if tensor.requires_grad and sizes[short] and name not in saving.never_saved(model):
            trainable[key] = short
            held |= {key} if id(tensor) in in_optimizer else set()
    # An optimizer that holds none of them works on flattened or master copies.
    trained = {key: name for key, name in trainable.items() if key in held or not held}
    missing = [name for key, name in trained.items() if not any(alias in stored for alias in names[key])]
    unknown = sum(size for name, size in stored.items() if name not in sizes)
    if renames and unknown >= sum(sizes[name] for name in missing):
        missing = []
    empty = [name for name, size in stored.items() if size == 0 and sizes.get(name)]
    return len(trained), tuple(missing), tuple(empty)


def custom_loading(model: Any, *, resumes: bool) -> CustomCode | None:
    """The model's own code that a resume runs or, without one, that `from_pretrained` runs."""
    for name in ("state_dict", "load_state_dict") if resumes else ("_init_weights",):
        if (method := user_method(unwrapped(model), name)) and (place := defined_at(method)):
            return CustomCode(name, place)
    return None


def has_shards(folder: Path) -> bool:
    return any(folder.glob("global_step*")) or any(folder.glob("pytorch_model_fsdp*"))
