"""Follows in-place writes to integer tensors and lists, so that label masking can be located and undone."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trainguard.compat.torch_.devices import address
from trainguard.compat.torch_.tensors import is_plain
from trainguard.core.facts.batch import IGNORE
from trainguard.inspection.batch import INTEGERS
from trainguard.inspection.source import caller
from trainguard.tracing.mode import Call, Listener

_COMPARISONS = frozenset({"eq", "ne", "__eq__", "__ne__"})
_SELECTIVE = frozenset({"masked_fill_", "masked_scatter_", "index_put_", "index_fill_", "scatter_"})


def contains_ignore_index(values: Iterable[Any]) -> bool:
    return any(isinstance(value, int) and value == IGNORE for value in values)


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors have an element in common."""
    if first.is_contiguous() and second.is_contiguous() and first.device == second.device:
        start, other = address(first), address(second)
        return max(start, other) < min(start + first.nbytes, other + second.nbytes)
    if first.is_cpu and second.is_cpu:
        a, b = np.from_dlpack(first), np.from_dlpack(second)
        return bool(np.may_share_memory(a, b) and np.shares_memory(a, b))
    if first.untyped_storage() is not second.untyped_storage():
        return False
    a, b = (_addresses(tensor) for tensor in (first, second))
    return bool(np.isin(a, b).any())


def _addresses(tensor: torch.Tensor) -> np.ndarray:
    cells = torch.arange(tensor.untyped_storage().nbytes() // tensor.element_size(), device="cpu")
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
        """Whether a value that it wrote has not been masked since."""
        return bool((self.changed & (self.target != IGNORE)).any())


class WriteLog(Listener):
    """Records label masking and other selective writes. With `suppress`, masking has no effect.

    `within` limits it to the memory of some tensors.
    """

    def __init__(self, *, suppress: bool = False, within: Sequence[torch.Tensor] | None = None) -> None:
        self._suppress, self._within = suppress, within
        self._before: torch.Tensor | None = None
        self.writes: list[Write] = []
        self.list_writes: list[str | None] = []
        self.exported: str | None = None
        """Where an integer tensor was first handed to NumPy, whose writes cannot be seen."""
        self.compared: list[tuple[torch.Tensor, Any]] = []
        """Tensors compared with a token id after masking, and the results, unless those were only used to mask."""

    def before(self, call: Call) -> None:
        in_place = call.name == "__setitem__" or (call.name.endswith("_") and not call.name.endswith("__"))
        self._before = call.args[0].clone() if in_place and self._follows(call) else None

    def after(self, call: Call) -> None:
        name, args, before = call.name, call.args, self._before
        if before is None:
            if name in ("numpy", "__array__") and self._follows(call):
                self.exported = self.exported or caller()
            elif name in _COMPARISONS and self.masking and self._follows(call) and not contains_ignore_index(args[1:]):
                self.compared.append((args[0], call.result))
            return
        if (target := args[0]).shape != before.shape:
            return
        changed = target != before
        masks = contains_ignore_index([*args[1:], *call.kwargs.values()]) or bool(
            changed.any() & (target[changed] == IGNORE).all()
        )
        if masks:
            self.compared = [pair for pair in self.compared if not any(pair[1] is arg for arg in args)]
        if masks or self.masking or name in _SELECTIVE or (name == "__setitem__" and _is_selective(args[1])):
            self.writes.append(Write(target, before, changed, masks, caller()))
            if masks and self._suppress:
                self.writes[-1].undo()

    def _follows(self, call: Call) -> bool:
        if not (call.args and is_plain(tensor := call.args[0]) and tensor.dtype in INTEGERS):
            return False
        return self._within is None or any(tensor.untyped_storage() is t.untyped_storage() for t in self._within)

    @property
    def masking(self) -> list[Write]:
        return [write for write in self.writes if write.masks]

    def new_list(self, items: Iterable[Any]) -> list[Any]:
        """A list that ignores writes of the ignore index, and records their locations here."""
        return _ListWithoutMasking(items, self.list_writes)


class _ListWithoutMasking(list[Any]):
    def __init__(self, items: Iterable[Any] = (), log: list[str | None] | None = None) -> None:
        super().__init__(items)
        self._log = [] if log is None else log

    def __setitem__(self, index: Any, value: Any) -> None:
        values = list(value) if isinstance(index, slice) else [value]
        if not contains_ignore_index(values):
            super().__setitem__(index, values if isinstance(index, slice) else value)
        else:
            self._log.append(caller())


def _is_selective(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(part, torch.Tensor | np.ndarray | list) for part in parts)
