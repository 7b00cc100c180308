"""The part of a weight that a rank can read without a collective (torch 2.6 to 2.13, deepspeed 0.20)."""

from collections.abc import Iterator
from math import ceil, prod
from typing import Any, NamedTuple

import torch
from torch import nn

from trainguard.compat.models import full_shape, is_dtensor, without_adapters
from trainguard.compat.optimizers import local


def local_shard(parameter: Any) -> torch.Tensor:
    """The values that this rank keeps between steps. Under ZeRO-3 they are flat, and on NVMe there are none."""
    if (partition := getattr(parameter, "ds_tensor", None)) is None:
        return local(parameter)
    count = (
        max(parameter.ds_numel - (local_shard_offset(parameter) or 0), 0)
        if partition.numel() == partition.ds_numel
        else 0
    )
    return partition.detach()[:count]


def local_shard_offset(parameter: Any) -> int | None:
    """The offset of `local_shard` in the flattened weight. None if it is not one contiguous range."""
    if (partition := getattr(parameter, "ds_tensor", None)) is not None:
        return int(partition.ds_numel * torch.distributed.get_rank(parameter.ds_process_group))
    if not is_dtensor(parameter):
        return 0
    mesh, cuts = parameter.device_mesh, [i for i, each in enumerate(parameter.placements) if not each.is_replicate()]
    if not cuts:
        return 0
    if len(cuts) > 1 or parameter.placements[cuts[0]] != torch.distributed.tensor.Shard(0):
        return None
    return int(ceil(parameter.shape[0] / mesh.size(cuts[0])) * mesh.get_local_rank(cuts[0]) * prod(parameter.shape[1:]))


def full_size(parameter: Any) -> int:
    return prod(full_shape(parameter))


def is_shard(parameter: Any) -> bool:
    """Whether it is sharded by FSDP2, tensor parallelism or ZeRO-3, none of which flatten parameters together."""
    return is_dtensor(parameter) or hasattr(parameter, "ds_id")


def is_flattened(model: nn.Module) -> bool:
    """FSDP 1 joins parameters into one vector, and leaves a rank with empty ones and no gradients for them."""
    return any(not vars(p).keys().isdisjoint(("_fsdp_flattened", "_is_flat_param")) for p in model.parameters())


def has_replicas(parameter: Any, ranks: int) -> bool:
    """Whether any of its values is kept by more than one of so many ranks."""
    if hasattr(parameter, "ds_id"):
        return bool(torch.distributed.get_world_size(parameter.ds_process_group) < ranks)
    if not is_dtensor(parameter):
        return True
    sizes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
    return prod(size for size, placement in sizes if not placement.is_replicate()) < ranks


def is_first_replica(parameter: Any) -> bool:
    placements = enumerate(parameter.placements) if is_dtensor(parameter) else ()
    return not any(each.is_replicate() and parameter.device_mesh.get_local_rank(axis) for axis, each in placements)


class LocalTensor(NamedTuple):
    """What rank 0 has of a tensor."""

    shape: tuple[int, ...]
    leading: torch.Tensor | None
    """The tensor, its leading block, or its first elements. None if its values cannot be read here."""
    source: Any
    is_buffer: bool = False


def local_tensors(model: nn.Module) -> Iterator[tuple[str, LocalTensor]]:
    """The parameters and persistent buffers of the model inside all wrappers. `state_dict` would run hooks."""
    base, flattened = without_adapters(model), _flattened(model)
    # Some plans of tensor parallelism leave plain tensors that are shards.
    may_be_cut = (vars(base).get("_tp_size") or 1) > 1
    for path, module in base.named_modules(remove_duplicate=False):
        found = {
            name: local_tensor(module, name, tensor)
            for name, tensor in (*module._parameters.items(), *module._buffers.items())
            if tensor is not None
            and not (
                name in module._non_persistent_buffers_set or name == "_flat_param" or nn.parameter.is_lazy(tensor)
            )
            and (is_dtensor(tensor) or not (may_be_cut or type(module).__module__.startswith("deepspeed.")))
        }
        for name, held in (found | flattened.get(module, {})).items():
            yield f"{path}.{name}" if path else name, held


def is_quantised(model: nn.Module) -> bool:
    return any(_is_packed(module) or vars(module).get("is_quantized") for module in model.modules())


def _is_packed(module: nn.Module) -> bool:
    return type(module).__module__.startswith("bitsandbytes.") and isinstance(module, nn.Linear)


def local_tensor(module: Any, name: str, tensor: Any) -> LocalTensor:
    if name == "weight" and _is_packed(module):
        return LocalTensor((module.out_features, module.in_features), None, tensor)
    shape, leading = full_shape(tensor), tensor
    if is_dtensor(tensor):
        plain = all(type(placement).__name__ in ("Shard", "Replicate") for placement in tensor.placements)
        leading = tensor._local_tensor if plain and not any(tensor.device_mesh.get_coordinate() or [1]) else None
    elif hasattr(tensor, "ds_tensor"):
        leading = None if tensor.ds_tensor is None else tensor.ds_tensor.detach()[: prod(shape)]
    return LocalTensor(shape, _readable(leading), tensor, name in module._buffers)


def _readable(tensor: torch.Tensor | None) -> torch.Tensor | None:
    if tensor is None or type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return None
    packed = tensor.is_quantized or tensor.is_complex() or (tensor.element_size() == 1 and tensor.dtype != torch.bool)
    return None if packed or tensor.is_meta or not tensor.numel() else tensor.detach()


def _flattened(model: nn.Module) -> dict[nn.Module, dict[str, LocalTensor]]:
    """FSDP 1 joins parameters into one vector, whose start is on rank 0."""
    found: dict[nn.Module, dict[str, LocalTensor]] = {}
    for handle in filter(None, (vars(module).get("_handle") for module in model.modules())):
        if (flat := getattr(handle, "flat_param", None)) is None:
            continue
        sources = flat._params or [flat] * len(flat._shapes)
        parts = zip(flat._param_infos, flat._shapes, flat._shard_param_infos, sources, strict=True)
        for (name, module, _), shape, shard, source in parts:
            leading = None
            if shard.in_shard and shard.intra_param_start_idx == 0:
                # Until the first forward pass, the parameter itself is the shard.
                values = flat._local_shard if hasattr(flat, "_local_shard") else flat
                leading = values.detach()[shard.offset_in_shard :][: shard.numel_in_shard]
            held = LocalTensor(tuple(shape), _readable(leading), source)
            if name == "weight" and _is_packed(module):
                held = local_tensor(module, name, source)
            found.setdefault(module, {})[name] = held
        for name, module, _, first_name, first_module, _ in flat._shared_param_infos:
            found.setdefault(module, {})[name] = found[first_module][first_name]
    return found
