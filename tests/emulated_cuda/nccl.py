"""Process groups that are called "nccl" and refuse host tensors, as NCCL's do. gloo carries their data."""

from typing import Any

import torch
import torch.cuda.nccl
from torch.distributed import Backend
from torch.distributed import distributed_c10d as c10d

_new_group = c10d._new_process_group_helper
_all_gather = c10d.ProcessGroup.all_gather_single


def _new_group_on_gloo(size: int, rank: int, ranks: list[int], backend: str, *args: Any, **options: Any) -> Any:
    name = "nccl" if backend == Backend.UNDEFINED else str(backend)
    carrier = "cuda:gloo" if name == "nccl" else name.replace("nccl", "gloo")
    group, store = _new_group(size, rank, ranks, Backend(carrier), *args, **options)
    if store is not None:
        c10d._world.pg_map[group] = (name, store)
    return group, store


def _all_gather_of_any_shape(group: Any, output: torch.Tensor, given: torch.Tensor, *args: Any, **options: Any) -> Any:
    """NCCL asks only for the right number of elements, and gloo for the right shape."""
    if given.is_cuda and given.is_contiguous() and output.is_contiguous():
        output, given = output.view(-1), given.view(-1)
    return _all_gather(group, output, given, *args, **options)


def install() -> None:
    c10d.ProcessGroup.all_gather_single = _all_gather_of_any_shape  # type: ignore[method-assign, assignment]
    vars(c10d).update(_new_process_group_helper=_new_group_on_gloo, _NCCL_AVAILABLE=True)
    vars(torch.cuda.nccl)["version"] = lambda: (0, 0, 0)
    # DDP has no timer for this device.
    torch.distributed.Logger.set_runtime_stats_and_log = lambda self: None  # type: ignore[method-assign]
