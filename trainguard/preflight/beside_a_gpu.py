"""Lets a check continue in a process that cannot use the GPU on which the trainer's model and data may be."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from trainguard.compat import plain_layers
from trainguard.compat.torch_.host import cpu_as_device
from trainguard.compat.transformers_ import placing
from trainguard.isolation.dry_run import is_isolated, without_the_device

COPIED_BYTES = 1 << 30


class HostData:
    """Create it before the fork. It copies the GPU tensors that are not weights, such as rows and class weights."""

    def __init__(self) -> None:
        self._is_needed = torch.cuda.is_initialized()
        tensors = sorted(_data_on_gpus(), key=lambda each: each.nbytes) if self._is_needed else []
        sizes = accumulate(each.nbytes for each in tensors)
        self._copies = [(each, each.cpu()) for each, size in zip(tensors, sizes, strict=True) if size <= COPIED_BYTES]

    @contextmanager
    def in_place(self, trainer: Any = None) -> Iterator[None]:
        """Permanent, so only for a process that will not train. The trainer's models lose their hub kernels."""
        if not self._is_needed:
            yield
            return
        originals = [tensor.data for tensor, _ in self._copies]  # noqa: F841 (a child must not free a GPU's memory)
        for tensor, copy in self._copies:
            tensor.data = copy
        models = [each for each in vars(trainer).values() if isinstance(each, nn.Module)] if trainer else []
        for model in models:
            placing.keep_loading(model)
        for model in models:
            plain_layers.remove_device_code(model)
        with (without_the_device if is_isolated() else cpu_as_device)({}):
            yield


def _data_on_gpus() -> list[Tensor]:
    """The GPU tensors other than weights, gradients and optimizer state."""
    objects = gc.get_objects()
    others: list[Any] = [each.grad for each in objects if issubclass(type(each), nn.Parameter)]
    for each in objects:
        if issubclass(type(each), torch.optim.Optimizer):
            states = vars(each).get("state", {}).values()
            others += [value for state in states if isinstance(state, dict) for value in state.values()]
    known = set(map(id, others))
    plain = (each for each in objects if type(each) is Tensor and id(each) not in known)
    return [each for each in plain if each.is_cuda and each.layout is torch.strided and not each.requires_grad]
