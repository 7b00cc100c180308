"""Finds the tensors on an accelerator that a pass may read, and copies them to the host before a fork."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from trainguard.compat.ownership import is_user_defined
from trainguard.compat.torch_.host import is_on_host
from trainguard.inspection.source import describe
from trainguard.isolation.dry_run import Unavailable

MAX_OTHER_BYTES = 256 << 20
"""The limit for copies other than parameters: buffers, attributes, and tensors that user functions refer to."""
_MAX_ITEMS, _MAX_OBJECTS = 256, 20_000
_SCALARS = (int, float, bool, str, bytes, type(None))


class HostCopies:
    def __init__(self, model: nn.Module, others: Iterable[Any], *, weights: bool, blank: bool = False) -> None:
        """`others` are the trainer and the like. Without `weights`, the model's parameters are left out.

        With `blank`, the device is not read, and the copies are zeros.
        """
        self._blank = blank
        self.by_id: dict[int, Tensor] = {}
        self._originals: list[Tensor] = []  # While they live, no other object has their ids.
        for parameter in model.parameters() if weights else ():
            self._copy(parameter)
        bytes_left = MAX_OTHER_BYTES
        for tensor in _reachable_tensors(model, others):
            if (
                type(tensor) in (Tensor, nn.Parameter)
                and tensor.layout is torch.strided
                and tensor.nbytes <= bytes_left
            ):
                bytes_left -= self._copy(tensor)

    def _copy(self, tensor: Tensor) -> int:
        if is_on_host(tensor):
            return 0
        try:
            copy = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu") if self._blank else tensor.detach().cpu()
        except RuntimeError as error:  # The training step may have made the device unusable.
            raise Unavailable(f"the model cannot be copied from its accelerator ({describe(error)})") from None
        if isinstance(tensor, nn.Parameter):
            copy = nn.Parameter(copy, tensor.requires_grad)
            for hook in (tensor._backward_hooks or {}).values() if tensor.requires_grad else ():
                copy.register_hook(hook)
        self.by_id[id(tensor)] = copy
        self._originals.append(tensor)
        return copy.nbytes


def _reachable_tensors(model: nn.Module, others: Iterable[Any]) -> Iterator[Tensor]:
    """Breadth-first. It only reads attributes, and runs no code of the objects that it visits."""
    modules, others = list(model.modules()), [other for other in others if other is not None]
    seen = {id(each) for each in (*modules, *model.parameters(), *others)}
    pending: deque[Any] = deque([*model.buffers(), *(part for owner in (*modules, *others) for part in _parts(owner))])
    left = len(pending) + _MAX_OBJECTS
    while pending and (left := left - 1) >= 0:
        if id(value := pending.popleft()) in seen:
            continue
        seen.add(id(value))
        if issubclass(type(value), Tensor):
            yield value
        elif issubclass(type(value), nn.Module):
            weights = [each for each in nn.Module.parameters(value) if not nn.parameter.is_lazy(each)]
            if (
                sum(each.nbytes for each in weights) > MAX_OTHER_BYTES
            ):  # Half of a teacher's weights would be of no use.
                seen.update(map(id, weights))
            pending += [*nn.Module.buffers(value), *_parts(value)]
        elif _is_followed(value):
            pending += _parts(value)


def _is_followed(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, torch.optim.Optimizer | ModuleType):
        return False
    if issubclass(kind, list | tuple | dict | partial | MethodType):
        return True
    return is_user_defined(value if issubclass(kind, FunctionType | type) else kind)


def _parts(value: Any) -> list[Any]:
    kind = type(value)
    parts: list[Any] = []
    for container in (dict, list, tuple):
        if issubclass(kind, container):
            parts += islice(dict.values(value) if container is dict else container.__iter__(value), _MAX_ITEMS)
    if kind is FunctionType:
        parts += [*map(value.__globals__.get, value.__code__.co_names), value.__defaults__]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # It is empty.
                parts.append(cell.cell_contents)
    elif kind is MethodType:
        parts += [value.__func__, value.__self__]
    elif kind is partial:
        parts += [value.func, value.args, value.keywords]
    elif issubclass(kind, type):
        parts += [*vars(value).values(), *value.__bases__]
    elif kind not in (dict, list, tuple):
        with suppress(AttributeError):
            parts += [kind, *object.__getattribute__(value, "__dict__").values()]
    return [part for part in parts if type(part) not in _SCALARS]
