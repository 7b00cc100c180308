"""Where torch (2.6 to 2.13) and Transformers (4.57 to 5.x) keep what tensor parallelism did to a layer."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import partial
from math import prod
from typing import Any

from torch import nn

from trainguard.compat.models import is_dtensor


def output_shards(layer: nn.Module) -> int | None:
    """Into how many shards the layer's returned outputs are split. None if it is not tensor-parallel."""
    weight: Any = layer._parameters.get("weight")
    if not is_dtensor(weight) or (layout := next(_output_layouts(layer), None)) is None:
        return None
    if not layout.is_shard() or layout.dim not in (-1, 2):
        return 1
    from torch.distributed.tensor import Shard

    # FSDP's sharding of an already sharded weight has a separate placement type.
    cuts = [axis for axis, cut in enumerate(weight.placements) if type(cut) is Shard and cut.dim == 0]
    return prod(weight.device_mesh.size(axis) for axis in cuts)


def planned_shards(model: Any, path: str, size: int) -> int:
    """The same for a model whose plan has not been applied, as in preflight."""
    plan = getattr(model, "_tp_plan", None) or {}
    return size if any(style == "colwise" and fnmatchcase(path, key) for key, style in plan.items()) else 1


def planned_size(model: Any, arguments: Any) -> int:
    """`arguments` is the TrainingArguments, or the Accelerator."""
    config = getattr(arguments, "parallelism_config", None)
    return int(getattr(model, "_tp_size", None) or getattr(config, "tp_size", None) or 1)


def shard_shapes(tensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """A DTensor's local shape as its metadata implies it, and as it is. None for non-standard placements."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    position, local = tensor.device_mesh.get_coordinate(), tensor._local_tensor
    if (
        position is None
        or not local.numel()
        or any(type(p) not in (Shard, Replicate, Partial) for p in tensor.placements)
    ):
        return None
    implied = list(tensor.shape)
    for axis, placement in enumerate(tensor.placements):
        if placement.is_shard():
            whole = implied[placement.dim]
            chunk = -(-whole // tensor.device_mesh.size(axis))
            implied[placement.dim] = max(0, min(chunk, whole - chunk * position[axis]))
    return tuple(implied), tuple(local.shape)


def _output_layouts(layer: nn.Module) -> Iterator[Any]:
    """A style leaves itself, or its output function, in the closure of a hook or of the replaced `forward`."""
    from torch.distributed.tensor import Placement

    for function in (vars(layer).get("forward"), *layer._forward_hooks.values()):
        for cell in getattr(function, "__closure__", None) or ():
            held = cell.cell_contents
            layouts = held.args[0] if isinstance(held, partial) and held.args else getattr(held, "output_layouts", None)
            for layout in layouts if isinstance(layouts, tuple | list) else (layouts,):
                if isinstance(layout, Placement):
                    yield layout
