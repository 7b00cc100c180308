"""Gathers a few rows of a sharded matrix on the host, through trainguard's links."""

import torch
from torch import nn

from trainguard.compat.models import full_shape
from trainguard.compat.shards import is_first_replica, local_shard, local_shard_offset
from trainguard.distributed.sync import RankSync

MAX_BYTES = 128 << 20


def gather_rows(sync: RankSync, weight: nn.Parameter, rows: list[int]) -> torch.Tensor | None:
    """Every rank must call it. None if the rows are too many, or the ranks' parts do not add up to them."""
    width, start, part = full_shape(weight)[1], local_shard_offset(weight), local_shard(weight).flatten()
    if start is None or len(rows) * width * weight.element_size() > MAX_BYTES:
        return None
    spans, pieces = [], []
    for index, row in enumerate(rows if is_first_replica(weight) and part.dtype == weight.dtype else ()):
        first, end = max(row * width, start), min((row + 1) * width, start + len(part))
        if first < end:  # ZeRO-3 may cut a row in two.
            spans.append((index * width + first - row * width, end - first))
            pieces.append(part[first - start : end - start])
    local = torch.cat(pieces).cpu().view(torch.uint8).numpy() if pieces else None
    joined, known = torch.zeros(len(rows) * width, dtype=weight.dtype, device="cpu"), {}
    for their_spans, data in sync.gather("rows", (spans, local)) or ():
        values = torch.from_numpy(data).view(weight.dtype).split([n for _, n in their_spans]) if their_spans else ()
        for (first, count), piece in zip(their_spans, values, strict=True):
            joined[first : first + count], known[first] = piece, count
    return joined.view(-1, width) if sum(known.values()) == len(joined) else None
