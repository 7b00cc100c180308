"""Inspects the tensors that the user's code passes to `torch.distributed`, before the backend gets them.

The process group's methods are patched, so it does not matter how or when a collective was imported.

What gloo does with non-contiguous CPU tensors on torch 2.13 (tests/distributed/test_layout_ranks.py checks this):
- `all_reduce`, `reduce`, `broadcast`, `scatter` and the output of `reduce_scatter`: silently wrong with gaps, and wrong
  if transposed unless all ranks transpose alike.
- The inputs of `reduce_scatter` and `reduce_scatter_tensor`: right with gaps; transposed as above.
- The output of `all_to_all_single`: silently wrong. Its input, and `send`: refused.
- `all_gather`, `all_gather_into_tensor`, `gather` and `all_to_all`: right.
"""

import json
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from trainguard.checks.layout.facts.buffers import Harm, StridedBuffer, UncheckedBuffer
from trainguard.compat.parallelism import wrap_collectives
from trainguard.compat.patcher import Patcher
from trainguard.compat.torch_ import collectives
from trainguard.compat.torch_.collectives import RawBuffer
from trainguard.engine.errors import internal_error
from trainguard.inspection.source import place

_INTERNAL_FOLDERS = tuple(str(folder / "_")[:-1] for folder in (Path(torch.__file__).parent, Path(__file__).parents[1]))
_LAYOUT_TIMEOUT_SECONDS = 5.0
_MAX_LAYOUTS = 1024


class CollectiveWatch:
    """`emit` judges a fact, and raises to keep the collective from running. `store` gives the ranks' store."""

    def __init__(self, emit: Callable[[Any], None], store: Callable[[], Any | None]) -> None:
        self._emit, self._store = emit, store
        self._calls: Counter[tuple[str, str]] = Counter()
        self._layouts: set[Any] = set()

    def install(self, patcher: Patcher) -> None:
        wrap_collectives(patcher, self._call)

    def _call(self, collective: str, original: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
        frame = sys._getframe(2)
        try:
            fact = self._inspect(collective, group, args, frame)
        except Exception as error:
            fact = internal_error("noncontiguous-collective", error)
        if fact is not None:
            self._emit(fact)
        try:
            return original(group, *args, **kwargs)
        except (RuntimeError, ValueError) as error:
            if "contiguous" in str(error) and (fact := _refusal(collective, group, args, frame)):
                self._emit(fact)
            raise

    def _inspect(self, collective: str, group: Any, args: tuple[Any, ...], frame: FrameType) -> Any:
        self._calls[group.group_name, collective] += 1
        tensors = collectives.buffers(args[:2])
        strided = not all(map(torch.Tensor.is_contiguous, tensors))
        if not strided and max(map(torch.Tensor.dim, tensors), default=0) < 2:
            return None
        if group.size() == 1 or (site := _user_site(frame)) is None:
            return None
        backend = collectives.backend_name(group, tensors[0])
        if backend != "gloo" or not tensors[0].is_cpu:
            reason = f"it is unknown how {backend} handles such a tensor on {tensors[0].device.type}"
            return UncheckedBuffer(collective, place(*site), reason) if strided else None
        raw = list(collectives.raw_buffers(collective, args, group.rank()))
        for buffer in raw:
            if harm := _harm(buffer):
                return _fact(collective, backend, buffer.tensor, harm, site)
        return self._compare_orders(collective, group, [buffer for buffer in raw if buffer.slot is not None], site)

    def _compare_orders(self, collective: str, group: Any, raw: list[RawBuffer], site: tuple[str, int]) -> Any:
        """A transposed tensor is harmless if all ranks transpose alike.

        So each rank posts a layout when it first uses it, and only a rank with a transposed tensor waits to read.
        """
        layouts = [[buffer.slot, list(buffer.tensor.shape), _order(buffer.tensor)] for buffer in raw]
        layout = (site, group.group_name, collective, text := json.dumps(layouts))
        transposed = [buffer for buffer in raw if (order := _order(buffer.tensor)) != sorted(order)]
        if not raw or layout in self._layouts:
            return None
        if len(self._layouts) >= _MAX_LAYOUTS:
            reason = f"ranks compare only their first {_MAX_LAYOUTS} layouts"
            return UncheckedBuffer(collective, place(*site), reason) if transposed else None
        if (store := self._store()) is None:
            reason = "the guards of the other ranks have not all joined"
            return UncheckedBuffer(collective, place(*site), reason) if transposed else None
        self._layouts.add(layout)
        call = f"order/{group.group_name}/{collective}/{self._calls[group.group_name, collective]}"
        store.set(f"{call}/{group.rank()}", text)
        deadline = time.monotonic() + _LAYOUT_TIMEOUT_SECONDS
        for rank in range(group.size()) if transposed else ():
            while not store.check([f"{call}/{rank}"]):
                if time.monotonic() > deadline:
                    return UncheckedBuffer(collective, place(*site), "another rank did not post its memory layout")
                time.sleep(0.005)
            for slot, shape, order in json.loads(store.get(f"{call}/{rank}")):
                for tensor, local_slot, _ in transposed:
                    if (local_slot, list(tensor.shape)) == (slot, shape) and _order(tensor) != order:
                        other = collectives.global_rank(group, rank)
                        return _fact(collective, "gloo", tensor, "disagreement", site, other)
        return None


def _order(tensor: torch.Tensor) -> list[int]:
    """The dimensions from outermost to innermost in memory, without those that use no memory."""
    axes = [axis for axis, size in enumerate(tensor.shape) if size > 1 and tensor.stride(axis) and tensor.numel()]
    return sorted(axes, key=tensor.stride().__getitem__, reverse=True)


def _harm(buffer: RawBuffer) -> Harm | None:
    """What goes wrong whatever the other ranks hold."""
    tensor = buffer.tensor
    if buffer.copied or tensor.is_contiguous():
        return None
    if any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
        return "overlap"
    extent = 1
    for axis in reversed(_order(tensor)):
        if tensor.stride(axis) != extent:
            return "gaps" if tensor.stride(axis) > extent else "overlap"
        extent *= tensor.shape[axis]
    return "order" if buffer.slot is None else None


def _refusal(collective: str, group: Any, args: tuple[Any, ...], frame: FrameType) -> StridedBuffer | None:
    tensor = next((tensor for tensor in collectives.buffers(args[:2]) if not tensor.is_contiguous()), None)
    if tensor is None or (site := _user_site(frame)) is None:
        return None
    return _fact(collective, collectives.backend_name(group, tensor), tensor, "refused", site)


def _fact(
    collective: str, backend: str, tensor: torch.Tensor, harm: Harm, site: tuple[str, int], other: int | None = None
) -> StridedBuffer:
    return StridedBuffer(collective, backend, tuple(tensor.shape), tensor.stride(), harm, place(*site), other)


def _user_site(frame: FrameType | None) -> tuple[str, int] | None:
    """The line that asked for the collective, unless it is torch's or trainguard's."""
    while frame is not None and collectives.is_front_end(frame):
        frame = frame.f_back
    if frame is None or frame.f_code.co_filename.startswith(_INTERNAL_FOLDERS):
        return None
    return frame.f_code.co_filename, frame.f_lineno
