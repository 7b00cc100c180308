"""Checksums by which ranks compare their weights and their data. Equal contents give equal sums in any process."""

from collections.abc import Iterable, Mapping
from typing import Any
from zlib import crc32

import numpy as np
import torch

from trainguard.compat.torch_.tensors import version
from trainguard.facts.batch import Batch, is_ids_key

ROUND = 16
"""In how many steps every parameter is read. With one step to arrive and one to vote, a drift is named within 18."""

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


class ParameterSums:
    """Frozen parameters are most of an adapter run's memory, so their sums are kept until torch notes a write."""

    def __init__(self) -> None:
        self._frozen: dict[int, tuple[int, int, torch.Tensor]] = {}
        """By a parameter's identity: its version, how often that was read, and its sum."""

    def of(self, parameter: torch.Tensor) -> torch.Tensor:
        known = self._frozen.pop(id(parameter), None)
        if parameter.requires_grad:
            return bit_sum(parameter)
        now = version(parameter)
        if known is None or known[0] != now:
            known = now, 1, bit_sum(parameter)
        elif known[1] < FROZEN_READS:
            known = now, known[1] + 1, bit_sum(parameter)
        self._frozen[id(parameter)] = known
        return known[2]


class Arriving:
    """Sums on their way to the host. Making one never waits for a device."""

    def __init__(self, sums: Iterable[torch.Tensor]) -> None:
        self._total, self._copies = 0, []
        by_device: dict[torch.device, list[torch.Tensor]] = {}
        for value in sums:
            if value.is_cpu:
                self._total += int(value)
            else:
                by_device.setdefault(value.device, []).append(value)
        for device, values in by_device.items():
            copy = torch.stack(values).to("cpu", non_blocking=True)
            module = torch.get_device_module(device)
            arrived = module.Event()
            arrived.record(module.current_stream(device))
            self._copies.append((copy, arrived))

    def digest(self) -> int:
        """Asked for a step later, when the copies are done unless the host is more than a whole step ahead."""
        total = self._total
        for copy, arrived in self._copies:
            arrived.synchronize()
            total += sum(copy.tolist())
        return total % (2**61 - 1)


def text_digest(value: Any) -> int:
    return crc32(repr(value).encode())


def batch_digest(batch: Batch) -> int | None:
    """None where the inputs are on a device: labels alone may well be equal."""
    values = batch.values
    # Where there are ids, the other integer columns follow from them, and what is on a device can be done without.
    has_ids = any(map(is_ids_key, values))
    telling = [t for key, t in values.items() if not has_ids or is_ids_key(key) or (t.is_floating_point() and t.is_cpu)]
    digest = hash(batch.rows) % 2**32
    for tensor in telling:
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
