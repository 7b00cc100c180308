"""Compares a step's estimated memory with the devices, and finds the fullest one."""

from dataclasses import dataclass

from trainguard.checks.run.facts.memory import Deployment
from trainguard.core.report_data import MemoryUse
from trainguard.memory.gpus import GIB
from trainguard.memory.sharding import Count, on_one_device

CUDA_CONTEXT_BYTES = 3 * GIB // 4
ALLOCATOR_OVERHEAD = 0.1
"""The share that the caching allocator reserves beyond what is allocated."""


@dataclass(frozen=True)
class Counts:
    """The estimate for one process. It has several GPUs only under a `device_map`."""

    by_gpu: dict[int, Count]
    paged: int = 0
    """The bytes of optimizer state in managed memory, which `by_gpu` does not include."""
    offloaded: int = 0
    """The same for the weights that a `device_map` leaves on the CPU or on disk."""
    untrained: int = 0
    """Of those, the bytes that the job means to train."""
    cannot_offload: bool = False
    """A `device_map` would offload weights that the job needs on a GPU, so they are counted on the last GPU."""
    hub_layers: tuple[str, ...] = ()
    """The layers that get a kernel from the hub."""


@dataclass(frozen=True)
class Fit:
    gpu: int
    count: Count
    memory: MemoryUse
    size: int
    """0 where it is not known."""
    room: int
    """The highest peak that leaves the device enough for its context and its allocator."""


def usable(size: int) -> int:
    return size - min(CUDA_CONTEXT_BYTES, size // 10)


def fits(counts: Counts, deployment: Deployment) -> list[Fit]:
    """The fullest device comes first."""

    def fit(gpu: int, count: Count) -> Fit:
        if deployment.sharding or (deployment.processes or 1) > 1:
            size = min(deployment.gpus[: deployment.processes], default=0)
        else:
            size = deployment.gpus[gpu] if gpu < len(deployment.gpus) else max(deployment.gpus, default=0)
        room = int(usable(size) / (1 + ALLOCATOR_OVERHEAD)) if deployment.on_gpu else size
        return Fit(gpu, count, on_one_device(count, deployment), size, room)

    def fullness(each: Fit) -> tuple[bool, float]:
        return each.memory.state > each.size > 0, each.memory.peak / max(each.room, 1)

    return sorted((fit(*each) for each in counts.by_gpu.items()), key=fullness, reverse=True)
