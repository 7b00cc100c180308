"""How a job is run on its devices, and the memory that it takes on one of them."""

from dataclasses import dataclass
from typing import Literal

from trainguard.report_data import Memory


@dataclass(frozen=True)
class Deployment:
    """What a check switches off, and a count must know."""

    on_gpu: bool = True
    autocast: Literal["bfloat16", "float16"] | None = None
    flash_attention: bool = False
    liger: bool = False
    bits: Literal[4, 8] | None = None
    double_quantisation: bool = False
    processes: int | None = None
    """None where nothing says."""
    sharding: Literal["DeepSpeed", "FSDP"] | None = None
    stage: int = 0
    """As ZeRO counts: optimizer state is sharded from 1, gradients from 2, and weights at 3."""
    offloads_optimizer: bool = False
    offloads_weights: bool = False
    bucket_elements: int = 0
    """Of DeepSpeed's buffers for the reduction of gradients. 0 stands for the square of the model's width."""
    checkpointing: bool = False
    """Beside what the trainer's arguments say."""
    stored_reference: bool = False
    """The reference's log probabilities are computed before training."""
    uncounted: tuple[str, ...] = ()
    unknown: str | None = None
    """Why no count can stand for the job."""


@dataclass(frozen=True)
class WayOut:
    change: str
    peak: int


@dataclass(frozen=True)
class MemoryNeed:
    memory: Memory
    device: int
    """In bytes, as all sizes here."""
    room: int
    """The highest peak that leaves the device enough for its context and its allocator."""
    ways: tuple[WayOut, ...] = ()


@dataclass(frozen=True)
class OutOfMemory:
    """The error that ends a run."""

    error: str
    rows: tuple[int, ...]
    shape: tuple[int, ...]
    """Of the batch's ids. Empty if it has none, or if the error came outside a pass."""
    usual_length: int | None
    weights: int
    gradients: int
    optimizer: int
    device: int | None
    checkpointing: bool
    adapter: bool
    batch_size: int
    accumulation: int
    in_evaluation: bool
