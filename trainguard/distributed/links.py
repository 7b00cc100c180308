"""Carries a few integers between a rank and its neighbours in a binary tree of the ranks.

Neighbours on one Linux host use a local socket, since each message through gloo has to wake a thread of gloo's own.
"""

import socket
import sys
import uuid
from array import array
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
import torch.distributed as dist

from trainguard.compat.torch_.distributed import default_timeout


class Link:
    """A failure is a `RuntimeError` either way, as that of any collective."""

    def __init__(self, group: Any, rank: int, local: socket.socket | None) -> None:
        self._group, self._rank, self.local = group, rank, local
        if local is not None:
            local.settimeout(default_timeout().total_seconds())

    def send(self, values: list[int]) -> None:
        if self.local is None:
            dist.send(torch.tensor(values, dtype=torch.int64, device="cpu"), self._rank, self._group)
        else:
            with suppress(OSError):  # The next `receive` tells.
                self.local.send(array("q", values))

    def receive(self, count: int) -> list[int]:
        if self.local is None:
            received = torch.empty(count, dtype=torch.int64, device="cpu")
            dist.recv(received, self._rank, self._group)
            return received.tolist()
        with suppress(OSError):
            if message := self.local.recv(8 * count):
                return array("q", message).tolist()
        raise RuntimeError(f"rank {self._rank} has ended, or did not come to trainguard's vote in time")


def connect(group: Any, exchange: Callable[[Any], list[Any]]) -> tuple[Link | None, list[Link]]:
    """A collective. Returns the link to this rank's parent and those to its children."""
    rank, size = group.rank(), group.size()
    parent, children = (rank - 1) // 2, range(2 * rank + 1, min(2 * rank + 3, size))
    name, servers, upward = f"\0trainguard-{uuid.uuid4().hex}-", {}, None
    with ExitStack() as cleanup:
        with suppress(OSError):
            for child in children if sys.platform == "linux" else ():
                servers[child] = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
                servers[child].bind(f"{name}{child}")
                servers[child].listen(1)
        names = exchange(name)
        with suppress(OSError):  # The name is unknown on another host.
            if rank and sys.platform == "linux":
                client = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
                client.connect(f"{names[parent]}{rank}")
                upward = client.dup()
        local = exchange(upward is not None)
        downward = [Link(group, child, servers[child].accept()[0] if local[child] else None) for child in children]
    return Link(group, parent, upward) if rank else None, downward
