"""Derives one device's share from the unsharded estimate, using the definitions of DDP, FSDP and ZeRO.

Under FSDP and ZeRO-3 a device holds its share, the weights outside the layers, two gathered layers, and the full
gradients of the former and of one layer. The host is assumed to have room for whatever is offloaded.
"""

from dataclasses import dataclass

from trainguard.checks.run.facts.memory import Deployment
from trainguard.core.report_data import MemoryUse

_MASTER_BYTES = 4


@dataclass(frozen=True)
class Count:
    """In bytes, unless a name says otherwise."""

    peak: int
    weights: int
    """The weights of all models, in the dtype of the forward pass."""
    gradients: int
    optimizer: int
    passing: int
    """The peak of everything else, which is mostly activations."""
    trained_elements: int
    stored_weights: int
    """In the dtype in which FSDP keeps them between passes."""
    gathered: int
    """The weights outside the layers and those of two layers, with the gradients of the former and of one layer."""
    width: int
    batch: str
    kept_outputs: int = 0
    """The most that an evaluation keeps for `compute_metrics`."""


def on_one_device(count: Count, deployment: Deployment) -> MemoryUse:
    processes = deployment.processes or 1
    if deployment.sharding is None or (deployment.sharding == "FSDP" and not deployment.stage):
        buckets = count.gradients if processes > 1 else 0  # DDP keeps a copy of all gradients.
        return MemoryUse(count.peak + buckets, count.weights, count.gradients + buckets, count.optimizer, count.batch)
    split = (_deepspeed if deployment.sharding == "DeepSpeed" else _fsdp)(count, deployment, processes)
    weights, gradients, optimizer, in_pass, in_update = split
    peak = weights + gradients + optimizer + max(count.passing + in_pass, in_update)
    return MemoryUse(peak, weights, gradients, optimizer, count.batch)


def _fsdp(count: Count, deployment: Deployment, processes: int) -> tuple[int, int, int, int, int]:
    """Under mixed precision accelerate keeps what is trained in float32. Offloading takes all three to the host."""
    gradients = _MASTER_BYTES * count.trained_elements if deployment.autocast else count.gradients
    kept = [
        0 if deployment.offloads_weights else size // processes
        for size in (count.stored_weights, gradients, count.optimizer)
    ]
    return kept[0], kept[1], kept[2], count.gathered + (count.weights if deployment.stage < 3 else 0), 0


def _deepspeed(count: Count, deployment: Deployment, processes: int) -> tuple[int, int, int, int, int]:
    stage, offloads = deployment.stage, deployment.offloads_optimizer
    weights = count.weights if stage < 3 else 0 if deployment.offloads_weights else count.weights // processes
    gradients = count.gradients if stage < 2 else 0 if offloads else count.gradients // processes
    master = 0 if offloads else _MASTER_BYTES * count.trained_elements // (processes if stage else 1)
    optimizer = 0 if offloads else count.optimizer // (processes if stage else 1) + master
    bucket = min(deployment.bucket_elements or count.width**2, count.trained_elements)
    in_pass = bucket * count.gradients // max(count.trained_elements, 1) + (count.gathered if stage == 3 else 0)
    # The update casts a rank's gradients to float32. Stage 3 does so for a billion elements at a time.
    return weights, gradients, optimizer, in_pass, master if stage < 3 else min(master, _MASTER_BYTES * 10**9)
