"""Follows in-place writes to integer tensors and lists, so that label masking can be named and undone."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from trainguard.facts.batch import IGNORE
from trainguard.inspection.batch import INTEGERS
from trainguard.inspection.source import caller

_COMPARISONS = frozenset({"eq", "ne", "__eq__", "__ne__"})
_SELECTIVE = frozenset({"masked_fill_", "masked_scatter_", "index_put_", "index_fill_", "scatter_"})


def is_write(func: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    name = getattr(func, "__name__", "")
    in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    return in_place and bool(args) and isinstance(args[0], torch.Tensor) and args[0].dtype in INTEGERS


def names_ignore(values: Iterable[Any]) -> bool:
    return any(isinstance(value, int) and value == IGNORE for value in values)


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors have an element in common."""
    if first.is_contiguous() and second.is_contiguous() and first.device == second.device:
        start, other = first.data_ptr(), second.data_ptr()
        return max(start, other) < min(start + first.nbytes, other + second.nbytes)
    if first.is_cpu and second.is_cpu:
        a, b = first.numpy(), second.numpy()
        return bool(np.may_share_memory(a, b) and np.shares_memory(a, b))
    if first.device != second.device or first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr():
        return False
    a, b = (_addresses(tensor) for tensor in (first, second))
    return bool(np.isin(a, b).any())


def _addresses(tensor: torch.Tensor) -> np.ndarray:
    cells = torch.arange(tensor.untyped_storage().nbytes() // tensor.element_size())
    return cells.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).numpy()


@dataclass
class Write:
    target: torch.Tensor
    before: torch.Tensor
    changed: torch.Tensor
    masks: bool
    """Whether it wrote the ignore index."""
    location: str | None

    def undo(self) -> None:
        self.target.copy_(torch.where(self.changed, self.before, self.target))

    @property
    def survives(self) -> bool:
        """Whether a value that it wrote is still there as a label."""
        return bool((self.changed & (self.target != IGNORE)).any())


class WriteLog(TorchFunctionMode):
    """Records label masking and other selective writes. With `suppress`, masking has no effect."""

    def __init__(self, *, suppress: bool = False) -> None:
        super().__init__()
        self.suppress = suppress
        self.writes: list[Write] = []
        self.list_writes: list[str | None] = []
        self.exported: str | None = None
        """Where an integer tensor was first handed to NumPy, whose writes cannot be seen."""
        self.compared: list[tuple[torch.Tensor, Any]] = []
        """Tensors that were compared with a token id after some masking, and the results, unless those only masked."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if not is_write(func, args):
            if args and isinstance(args[0], torch.Tensor) and args[0].dtype in INTEGERS:
                if name in ("numpy", "__array__"):
                    self.exported = self.exported or caller()
                elif name in _COMPARISONS and self.masking and not names_ignore(args[1:]):
                    self.compared.append((args[0], func(*args, **kwargs)))
                    return self.compared[-1][1]
            return func(*args, **kwargs)
        target, before = args[0], args[0].clone()
        result = func(*args, **kwargs)
        if target.shape != before.shape:
            return result
        changed = target != before
        masks = names_ignore([*args[1:], *kwargs.values()]) or bool(changed.any() & (target[changed] == IGNORE).all())
        if masks:
            self.compared = [pair for pair in self.compared if not any(pair[1] is arg for arg in args)]
        if masks or self.masking or name in _SELECTIVE or (name == "__setitem__" and _is_selective(args[1])):
            self.writes.append(Write(target, before, changed, masks, caller()))
            if masks and self.suppress:
                self.writes[-1].undo()
        return result

    @property
    def masking(self) -> list[Write]:
        return [write for write in self.writes if write.masks]

    def new_list(self, items: Iterable[Any]) -> list[Any]:
        """A list that masking leaves as it is, and reports here."""
        return _ListWithoutMasking(items, self.list_writes)


class _ListWithoutMasking(list[Any]):
    def __init__(self, items: Iterable[Any] = (), log: list[str | None] | None = None) -> None:
        super().__init__(items)
        self._log = [] if log is None else log

    def __setitem__(self, index: Any, value: Any) -> None:
        values = list(value) if isinstance(index, slice) else [value]
        if not names_ignore(values):
            super().__setitem__(index, values if isinstance(index, slice) else value)
        else:
            self._log.append(caller())


def _is_selective(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(part, torch.Tensor | np.ndarray | list) for part in parts)
