"""How a job is run on its devices, and the memory that it takes on one of them."""

from dataclasses import dataclass
from typing import Any, Literal

from trainguard.core.report_data import MemoryUse


@dataclass(frozen=True)
class LoadOptions:
    """The arguments of `from_pretrained` that decide where a model is, and which kernels it has."""

    device_map: Any = None
    max_memory: Any = None
    use_kernels: bool | None = None
    by_trl: bool = False
    """TRL loads it, and may choose the `device_map`."""
    is_default: bool = False
    """TRL has chosen it."""
    prefix: str = ""
    """The path of the module whose parts a finished `device_map` names."""


@dataclass(frozen=True)
class Deployment:
    """The hardware settings that a check switches off, but that the memory estimate needs."""

    on_gpu: bool = True
    autocast: Literal["bfloat16", "float16"] | None = None
    flash_attention: bool = False
    liger: bool = False
    bits: Literal[4, 8] | None = None
    double_quantisation: bool = False
    processes: int | None = None
    """None if unknown."""
    sharding: Literal["DeepSpeed", "FSDP"] | None = None
    stage: int = 0
    """The ZeRO stage: optimizer state is sharded from 1, gradients from 2, and weights at 3."""
    offloads_optimizer: bool = False
    offloads_weights: bool = False
    bucket_elements: int = 0
    """The size of DeepSpeed's gradient reduction buckets. 0 means the square of the hidden size."""
    checkpointing: bool = False
    """Gradient checkpointing is on, even if the training arguments do not say so."""
    stored_reference: bool = False
    """The reference's log probabilities are computed before training."""
    in_bfloat16: bool = False
    """Weights that the checked model has in float32 are counted as bfloat16."""
    loading: LoadOptions | None = None
    """For all models of a recipe. If None, it is read from each model."""
    may_spread: bool = True
    """The job leaves the `device_map` to TRL, where that loads the model."""
    visible_devices: str | None = None
    """The recipe's own value of `CUDA_VISIBLE_DEVICES`."""
    gpus: tuple[int, ...] = ()
    """The bytes of each. With `use_cpu`, those of one process."""
    knows_gpus: bool = True
    """False if only the GPU size is given, and the number of GPUs is unknown."""
    has_triton: bool = True
    """It is installed with torch on Linux."""
    is_recipe: bool = False
    dtype_key: str | None = None
    """The key by which the recipe sets the weights' dtype."""
    offloads_activations: bool = False
    uncounted: tuple[str, ...] = ()
    unknown: str | None = None
    """Why the job's memory cannot be estimated."""

    @property
    def is_one_gpu_process(self) -> bool:
        """Only there does a `device_map` spread or offload a model that is trained."""
        return self.on_gpu and not self.sharding and (self.processes or 1) == 1


@dataclass(frozen=True)
class Suggestion:
    change: str
    peak: int


@dataclass(frozen=True)
class MemoryNeed:
    memory: MemoryUse
    device: int
    """In bytes, as all sizes here."""
    room: int
    """The highest peak that leaves the device enough for its context and its allocator."""
    ways: tuple[Suggestion, ...] = ()
    place: str = ""
    """Which of several GPUs it is."""
    more_gpus_would_do: bool = False
    """A `device_map` spreads the model over GPUs whose number is not known, and it was counted on one."""
    untrained: int = 0
    """The bytes of weights that are to be trained, and that a `device_map` offloads."""


@dataclass(frozen=True)
class OutOfMemory:
    """The error that ends a run."""

    error: str
    rows: tuple[int, ...]
    shape: tuple[int, ...]
    """The shape of `input_ids`. Empty if it has none, or if the error came outside a pass."""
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
    in_float32: bool = False
    """Most weights are in float32, and they are on a GPU."""
    in_loop: bool = False
    """The run is a hand-written loop, which has no training arguments."""
