"""The `ProcessGroup` methods behind every collective (torch 2.6 to 2.13), and how gloo treats strides.

The table was measured on CPU tensors with torch 2.13; tests/distributed/layout_ranks.py measures it again.
"""

from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

METHODS = {
    "allreduce": "all_reduce",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "scatter": "scatter",
    "gather": "gather",
    "allgather": "all_gather",
    "_allgather_base": "all_gather_into_tensor",
    "all_gather_single": "all_gather_into_tensor",
    "reduce_scatter": "reduce_scatter",
    "_reduce_scatter_base": "reduce_scatter_tensor",
    "reduce_scatter_single": "reduce_scatter_tensor",
    "alltoall": "all_to_all",
    "alltoall_base": "all_to_all_single",
    "all_to_all_single": "all_to_all_single",
    "send": "send",
    "recv": "recv",
    "recv_anysource": "recv",
}
"""Each method's public name. A version of torch has only some of the methods."""

_FRONT_END = (
    "distributed_c10d.py",
    "c10d_logger.py",
    "overrides.py",
    "patcher.py",
    "typing_extensions.py",
    "warnings.py",
)


class RawBuffer(NamedTuple):
    """A tensor whose memory order matters to gloo."""

    tensor: torch.Tensor
    slot: int | None
    """Buffers in one slot are paired element by element across the ranks. None: paired with contiguous memory."""
    copied: bool = False
    """gloo works on a clone, which is dense but keeps the memory order."""


def raw_buffers(collective: str, args: tuple[Any, ...], rank: int) -> Iterator[RawBuffer]:
    """gloo copies the collective's other tensors with regard for their strides, or refuses them."""
    if collective in ("all_reduce", "broadcast", "reduce"):
        yield from (RawBuffer(tensor, 0) for tensor in buffers(args[:1]))
    elif collective in ("scatter", "reduce_scatter"):
        reduces = collective == "reduce_scatter"
        yield from (RawBuffer(tensor, rank) for tensor in buffers(args[:1]))
        for slot, tensor in enumerate(buffers(args[1:2])):
            if not (reduces and slot == rank):
                yield RawBuffer(tensor, slot, copied=reduces)
    elif collective == "reduce_scatter_tensor":
        yield from (RawBuffer(tensor, 0, copied=True) for tensor in buffers(args[1:2]))
    elif collective == "all_to_all_single":
        yield from (RawBuffer(tensor, None) for tensor in buffers(args[:1]))


def backend_name(group: Any, tensor: torch.Tensor) -> str:
    try:
        return str(group._get_backend(tensor.device).name()).lower()
    except (AttributeError, RuntimeError):
        return "the backend"


def global_rank(group: Any, rank: int) -> int:
    try:
        return dist.get_global_rank(group, rank)
    except ValueError:
        return rank


def replace_collectives(instead: Callable[[str], Any]) -> None:
    """Permanent, for a forked child. The backends' threads do not exist there, so a collective would hang."""
    if dist.is_available() and dist.is_initialized():
        for method, name in {**METHODS, "barrier": "barrier", "monitored_barrier": "barrier"}.items():
            setattr(dist.ProcessGroup, method, lambda *args, name=name, **kwargs: instead(name))
        torch._C._distributed_c10d._unregister_all_process_groups()  # Functional collectives find theirs by name.


def is_front_end(frame: FrameType) -> bool:
    """Whether the frame only passes a collective on from the code that asked for it."""
    code = frame.f_code
    return code.co_filename.endswith(_FRONT_END) or code.co_name == "__torch_function__"


def buffers(values: Any) -> list[torch.Tensor]:
    """The dense tensors among a collective's arguments."""
    found = []
    for value in values:
        if isinstance(value, (list, tuple)):
            found += buffers(value)
        elif isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested:
            found.append(value)
    return found
