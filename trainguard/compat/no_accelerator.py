"""A stub accelerator for a plain PyTorch loop. Creating a real one would set global state."""

from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from accelerate import DistributedType


class NoAccelerator:
    """The loop accumulates and casts by hand, so each step of its optimizer is an update."""

    project_dir = state = None
    sync_gradients, gradient_accumulation_steps, mixed_precision = True, 1, "no"
    _models = _dataloaders = ()

    def __init__(self) -> None:
        self.scaler: Any = None
        """Known once the loop has scaled a loss."""
        self.gradient_state = SimpleNamespace(active_dataloader=None)

    @property
    def num_processes(self) -> int:
        return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1

    @property
    def is_main_process(self) -> bool:
        return self.num_processes == 1 or dist.get_rank() == 0

    @property
    def distributed_type(self) -> DistributedType:
        if self.num_processes == 1:
            return DistributedType.NO
        return DistributedType.MULTI_CPU if dist.get_backend() == "gloo" else DistributedType.MULTI_GPU
