"""Checksums with which ranks compare their weights and data. Equal contents give equal sums in any process.

On a GPU the checksum is copied asynchronously, and compared one step later. A write to a frozen parameter's `.data`
after its last read is missed. So is a single change under ZeRO-1 or ZeRO-2, which the next update overwrites.
"""

from collections.abc import Iterable, Mapping
from typing import Any
from zlib import crc32

import numpy as np
import torch

from trainguard.compat.torch_.host_copy import HostCopy
from trainguard.compat.torch_.tensors import version
from trainguard.core.facts.batch import Batch, is_ids_key

CYCLE_STEPS = 16
"""The steps in which every parameter is read once. With one to copy and one to vote, a drift is reported within 18."""

FROZEN_READS = 2
"""One read finds a frozen parameter that was loaded differently, and a second one that the loop changes by `.data`."""

_WORDS = ((8, torch.int64), (4, torch.int32), (2, torch.int16), (1, torch.int8))
_COLUMN_BYTES = 1 << 16
_ROW_DEPTH, _ROW_ITEMS = 4, 256


def bit_sum(parameter: torch.Tensor) -> torch.Tensor:
    """The bits as integers, added with wrap-around: exact in any order, and changed by a change in any one element."""
    data = parameter.data
    try:
        return data.view(torch.int64).sum()
    except RuntimeError:  # Its rows do not consist of whole words.
        flat = data.permute(sorted(range(data.ndim), key=data.stride, reverse=True)).contiguous().view(-1)
    # The width of a word depends on the size alone, so that ranks with other offsets in memory get the same sum.
    width, word = next(pair for pair in _WORDS if flat.nbytes % pair[0] == 0)
    aligned = flat.clone() if flat.storage_offset() * flat.element_size() % width else flat
    return aligned.view(word).sum(dtype=word)


Sum = torch.Tensor | HostCopy


class ParameterSums:
    """Frozen parameters are most of an adapter run's memory, so their sums are kept until PyTorch records a write."""

    def __init__(self) -> None:
        self._frozen: dict[int, tuple[int, int, Sum]] = {}
        """By a parameter's id: its version, how often that version was read, and its sum, which is kept on the host."""

    def of(self, parameter: torch.Tensor) -> Sum:
        known = self._frozen.pop(id(parameter), None)
        if parameter.requires_grad:
            return bit_sum(parameter)
        now = version(parameter)
        reads = known[1] if known is not None and known[0] == now else 0
        if known is None or reads < FROZEN_READS:
            total = bit_sum(parameter)
            known = now, reads + 1, total if total.is_cpu else HostCopy(total)
        self._frozen[id(parameter)] = known
        return known[2]


class PendingSums:
    """Sums that are being copied to the host. This never waits for a device, and holds no memory there."""

    def __init__(self, sums: Iterable[Sum]) -> None:
        self._known: dict[int, int] = {}
        self._copies: list[tuple[list[int], HostCopy]] = []
        by_device: dict[torch.device, dict[int, torch.Tensor]] = {}
        for index, value in enumerate(sums):
            if isinstance(value, HostCopy):
                self._copies.append(([index], value))
            elif value.is_cpu:
                self._known[index] = int(value)
            else:
                by_device.setdefault(value.device, {})[index] = value
        self._copies += [(list(values), HostCopy(torch.stack([*values.values()]))) for values in by_device.values()]

    def sums(self) -> dict[int, int]:
        """By index. Call it a step later, when the copies are done unless the host is more than a step ahead."""
        while self._copies:
            indices, copy = self._copies.pop()
            self._known.update(zip(indices, copy.get().reshape(-1).tolist(), strict=True))
        return self._known

    def digest(self) -> int:
        return sum(self.sums().values()) % (2**61 - 1)


def text_digest(value: Any) -> int:
    return crc32(repr(value).encode())


def batch_digest(batch: Batch) -> int | None:
    """None if the inputs are on a device: labels alone may well be equal."""
    values = batch.values
    # Where there are ids, the other integer columns follow from them, and those on a device are not needed.
    has_ids = any(map(is_ids_key, values))
    compared = [
        t for key, t in values.items() if not has_ids or is_ids_key(key) or (t.is_floating_point() and t.is_cpu)
    ]
    digest = hash(batch.rows) % 2**32
    for tensor in compared:
        if not tensor.is_cpu:
            return None
        flat = np.from_dlpack(tensor.view(torch.int16) if tensor.dtype is torch.bfloat16 else tensor.detach()).ravel()
        digest = crc32(flat[:: flat.nbytes // _COLUMN_BYTES + 1].tobytes(), digest)
    return digest


def row_content(value: Any, depth: int = _ROW_DEPTH) -> list[Any]:
    """The integers and the text at the start of a row. Floats and paths may differ between nodes, and are left out."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        value = value.reshape(-1)[:_ROW_ITEMS].tolist()
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        return [item for part in value[:_ROW_ITEMS] for item in row_content(part, depth - 1)] if depth else []
    if isinstance(value, str):
        return [] if "/" in value or "\\" in value else [value[:_ROW_ITEMS]]
    return [value] if isinstance(value, int) else []
