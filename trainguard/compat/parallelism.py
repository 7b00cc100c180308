"""How a run divides its model and its data among the ranks.

Needed while none of this is public: torch 2.13, accelerate 1.16, datasets 5.2, transformers 5.27.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from accelerate.data_loader import BatchSamplerShard, IterableDatasetShard
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset, RandomSampler, Subset

from trainguard.checks.ranks.facts import DoubleSplit
from trainguard.compat.deepspeed_ import MasterWeights
from trainguard.compat.models import is_dtensor, is_sharded, unwrapped, wrappers
from trainguard.compat.optimizers import innermost
from trainguard.compat.ownership import is_user_defined
from trainguard.compat.patcher import Patcher
from trainguard.compat.torch_ import collectives
from trainguard.compat.torch_.loader import base_loader, dispatch_width, unsharded
from trainguard.compat.torch_.tensors import TorchDispatchMode

_DATA_AXES = ("dp", "fsdp", "replicate", "shard")


def strategy(accelerator: Any) -> str:
    return str(accelerator.distributed_type.value)


def ddp_around(model: nn.Module, accelerator: Any) -> DistributedDataParallel | None:
    """The model's DDP wrapper, even if the guard was given the model as it was before `prepare`."""
    inner = unwrapped(model)
    candidates = (layer for outer in (model, *accelerator._models) for layer in wrappers(outer))
    return next((c for c in candidates if isinstance(c, DistributedDataParallel) and unwrapped(c) is inner), None)


def wrap_ddp_forward(ddp: DistributedDataParallel, patcher: Patcher, around: Callable[..., Any]) -> bool:
    """`around` is called whenever a forward pass goes through the wrapper. False if that cannot be hooked."""
    return patcher.wrap(ddp, "_pre_forward", around)


def wrap_collectives(patcher: Patcher, around: Callable[..., Any]) -> None:
    """Route each collective of every process group through `around(name, original, group, ...)`."""
    for method, collective in collectives.METHODS.items():
        patcher.wrap(torch.distributed.ProcessGroup, method, partial(around, collective))


def replicated_parameters(model: nn.Module, ddp: DistributedDataParallel | None) -> dict[str, nn.Parameter]:
    inner = unwrapped(model)
    names = set(getattr(inner, "_ddp_params_and_buffers_to_ignore", ())) | (ddp.parameters_to_ignore if ddp else set())
    # The reducer spells a parameter of the root module with a leading dot.
    names = {name.removeprefix(".").removeprefix("_orig_mod.") for name in names}
    ignored = {id(p) for name, p in inner.named_parameters(remove_duplicate=False) if name in names}
    return {name: p for name, p in inner.named_parameters() if id(p) not in ignored}


def lets_replicas_differ(ddp: DistributedDataParallel | None, optimizer: Any) -> bool:
    """Whether replicas may differ by design: under post-local SGD, or with a custom DDP communication hook."""
    hooks = getattr(ddp, "_comm_hooks", ())
    if any(is_user_defined(hook) or hasattr(state, "start_localSGD_iter") for hook, state in hooks):
        return True
    return hasattr(getattr(optimizer, "optimizer", optimizer), "averager")


def zero_keeps_replicas(model: nn.Module, accelerator: Any, optimizer: Any) -> bool:
    """Stages 1 and 2 give every rank the whole model, unless its layers or its experts are divided among them too."""
    if not MasterWeights.fits(optimizer) or is_sharded(model):
        return False
    groups = innermost(optimizer).real_dp_process_group
    has_experts = any(getattr(parameter, "allreduce", True) is False for parameter in model.parameters())
    return not has_experts and all(torch.distributed.get_world_size(g) == accelerator.num_processes for g in groups)


class _WithoutZeros(TorchDispatchMode):
    """DDP returns its buckets only with new buffers, which would take as much memory as all the gradients."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (
            args[0].new_empty(0) if operator is torch.ops.aten.zeros_like.default else operator(*args, **kwargs or {})
        )


def reduced_parameters(ddp: Any) -> set[int] | None:
    """The parameters whose gradients DDP still all-reduces. It skips one whose dtype or device has changed."""
    try:
        with _WithoutZeros():
            buckets = ddp.reducer._get_zeros_like_grad_buckets()
    except (AttributeError, RuntimeError):
        return None
    return {
        id(parameter)
        for bucket in buckets
        for parameter in bucket.parameters()
        if (parameter.dtype, parameter.device) == (bucket.buffer().dtype, bucket.buffer().device)
    }


def batch_peers(model: nn.Module, accelerator: Any, ddp: DistributedDataParallel | None) -> int | None:
    """How many neighbouring ranks are meant to get the same batch. None if that is not known."""
    declared = getattr(getattr(accelerator, "parallelism_config", None), "non_data_parallel_size", 1)
    if declared > 1:
        return int(declared)
    if strategy(accelerator) == "MEGATRON_LM" or getattr(model, "mpu", None) is not None:
        return None
    if ddp is not None and ddp.process_group.size() != accelerator.num_processes:
        return None
    meshes = {p.device_mesh for p in model.parameters() if is_dtensor(p)}  # type: ignore[attr-defined]
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if meshes and not (fsdp and any(isinstance(module, fsdp.FSDPModule) for module in model.modules())):
        return None
    for mesh in meshes:
        names = mesh.mesh_dim_names or ("dp",) * (mesh.ndim == 1) or ("unnamed",)
        if mesh.size() != accelerator.num_processes or not all(name.startswith(_DATA_AXES) for name in names):
            return None
    return 1


def sequence_ranks(accelerator: Any) -> int:
    """Among how many ranks the loader splits each sequence. Context parallelism splits later, within the step."""
    return int(getattr(getattr(accelerator, "parallelism_config", None), "sp_size", None) or 1)


def training_loader(accelerator: Any, trainer: Any | None) -> Any | None:
    """In a hand-written loop, only a prepared loader is known, and only while it is read."""
    if trainer is not None:
        return trainer.callback_handler.train_dataloader
    return accelerator.gradient_state.active_dataloader


def _samplers(base: Any) -> Iterator[Any]:
    """Outermost first."""
    pending, seen = [base.batch_sampler, base.sampler], set()
    while pending:
        sampler = pending.pop(0)
        if sampler is not None and id(sampler) not in seen:
            seen.add(id(sampler))
            yield sampler
            pending += [getattr(sampler, name, None) for name in ("batch_sampler", "sampler")]


def is_shuffled(loader: Any) -> bool:
    """Whether the rows are known to come in a random order."""
    samplers = () if (base := base_loader(loader)) is None else _samplers(base)
    return any(isinstance(each, RandomSampler) or getattr(each, "shuffle", None) is True for each in samplers)


def index_split(loader: Any) -> int:
    """Into how many parts accelerate splits the batches of a map-style dataset."""
    if (base := base_loader(loader)) is None:
        return 1
    return max((shard.num_processes for shard in _samplers(base) if isinstance(shard, BatchSamplerShard)), default=1)


def double_split(loader: Any, accelerator: Any, data_ranks: int) -> DoubleSplit | None:
    """A split by rank that the sampler or dataset declares, in addition to accelerate's."""
    if (base := base_loader(loader)) is None:
        return None
    dispatched = dispatch_width(loader) is not None
    ways = data_ranks if dispatched else index_split(loader)
    if ways > 1 and any((getattr(sampler, "num_replicas", None) or 1) > 1 for sampler in _samplers(base)):
        return DoubleSplit("sampler", ways, dispatched)
    if isinstance(base.dataset, IterableDatasetShard):
        ways = base.dataset.num_processes
    elif any(loader is prepared for prepared in accelerator._dataloaders):
        ways = data_ranks  # A stream of several files is split by file, which leaves no wrapper.
    if ways > 1 and getattr(getattr(unsharded(base.dataset), "_distributed", None), "world_size", 1) > 1:
        return DoubleSplit("stream", ways, dispatched)
    return None


def splits_opaque_stream(loader: Any) -> bool:
    """Whether accelerate splits an iterable dataset that does not show whether it was already split by rank."""
    if (base := base_loader(loader)) is None or not isinstance(base.dataset, IterableDataset):
        return False
    split = dispatch_width(loader) is not None or isinstance(base.dataset, IterableDatasetShard)
    return split and not hasattr(unsharded(base.dataset), "_distributed")


def stored_row(dataset: Any, index: int) -> Any | None:
    """A row as it is stored. None where reading it would run the user's code."""
    datasets = sys.modules.get("datasets")
    if type(dataset) is Subset:
        place = int(dataset.indices[index])
        row = stored_row(dataset.dataset, place)
        return place if row is None else row
    if datasets is not None and type(dataset) is datasets.Dataset:
        place = index if dataset._indices is None else dataset._indices.column(0)[index].as_py()
        return dataset.data.slice(place, 1).to_pylist()[0]
    return dataset[index] if type(dataset) in (list, tuple) else None
