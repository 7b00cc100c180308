"""Creates the fast links, within a timeout and on all ranks or none: a gloo group, and local sockets within a host.

The group is not registered with torch, so the run's groups keep their names even if it fails.

It may take 10 seconds plus 20 ms per rank, and needs up to one TCP connection per peer. Without it the ranks are not
compared, and exchange their reports through the store at the end.
"""

import atexit
import math
import os
import socket
import struct
import sys
import threading
import uuid
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from trainguard.compat.torch_.distributed import default_timeout, gloo_group
from trainguard.distributed.links import GlooLink, Link, SocketLink, Tree, children_of, parent_of
from trainguard.distributed.store_channel import wait_until
from trainguard.render.text import describe

# The timeout starts when all ranks are present. Gloo connects every pair of ranks.
SETUP_SECONDS, SETUP_SECONDS_PER_RANK = 10.0, 0.02


@dataclass(frozen=True)
class SideGroup:
    name: int
    tree: Tree | None
    failure: str | None


_latest: SideGroup | None = None
"""Reused by later runs of this process, even if it has failed."""


def side_group(store: Any, store_tree: Tree) -> SideGroup:
    """A collective over `store_tree`."""
    global _latest
    known = _latest
    name = -1 if known is None or (known.tree is not None and known.tree.is_disconnected) else known.name
    highest, negated_lowest, new_name = store_tree.reduce([name, -name, uuid.uuid4().int % 2**62], max)
    if known is not None and highest == -negated_lowest != -1:
        return known
    attempt = _Attempt(store, store_tree.rank, store_tree.size)
    failure = attempt.outcome()
    (failed,) = store_tree.reduce([failure is not None], max)
    if failed:
        _latest = SideGroup(new_name, None, store.get("failure").decode())
    else:
        _latest = SideGroup(new_name, attempt.tree, None)
    return _latest


class _Attempt:
    """Runs in a separate thread, because gloo may hang in a name lookup or a connection despite its timeout."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._seconds = SETUP_SECONDS + SETUP_SECONDS_PER_RANK * size
        self._addresses = _PollingStore(dist.PrefixStore("gloo", store))
        self._failure = f"it took over {self._seconds:.0f} seconds"
        self.tree: Tree | None = None
        self._thread = threading.Thread(target=self._run, name="trainguard-side-group", daemon=True)
        self._thread.start()

    def outcome(self) -> str | None:
        """None on success, or else the reason that the first failing rank has posted."""
        wait_until(lambda: not self._thread.is_alive() or self._store.check(["failure"]), self._seconds)
        if self.tree is not None:
            return None
        first = self._store.compare_set("failure", "", self._failure).decode()
        self._addresses.abandoned = True
        atexit.register(self._thread.join, self._seconds)  # A thread that leaves torch too late aborts the process.
        return str(first)

    def _run(self) -> None:
        try:
            group = gloo_group(self._addresses, self._rank, self._size, self._seconds)
            local = _local_sockets(Tree(self._rank, self._size, lambda rank: GlooLink(rank, self._seconds, group)))
            seconds = default_timeout().total_seconds()

            def link_to(rank: int) -> Link:
                return SocketLink(rank, seconds, local[rank]) if rank in local else GlooLink(rank, seconds, group)

            self.tree = Tree(self._rank, self._size, link_to)
        except Exception as error:
            self._failure = f"on rank {self._rank}, {describe(error)}"


class _PollingStore(dist.Store):
    """Gloo waits for its peers' addresses inside the store, which would block the connection that all threads share."""

    def __init__(self, store: Any) -> None:
        super().__init__()
        self._store, self.abandoned = store, False

    def set(self, key: str, value: Any) -> None:
        self._store.set(key, value)

    def add(self, key: str, value: int) -> int:
        return int(self._store.add(key, value))

    def check(self, keys: list[str]) -> bool:
        return bool(self._store.check(keys))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return bytes(self._store.get(key))

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        wait_until(lambda: self.abandoned or self.check(keys), math.inf)
        if self.abandoned:
            raise RuntimeError("the side group was abandoned")


def _local_sockets(tree: Tree) -> dict[int, socket.socket]:
    """A collective, which also tests each gloo link. Returns a socket for each neighbour on this Linux host."""
    rank, children = tree.rank, children_of(tree.rank, tree.size)
    name, servers, connected = f"\0trainguard-{uuid.uuid4().hex}-", {}, {}
    with ExitStack() as cleanup:
        with suppress(OSError):
            for child in children if sys.platform == "linux" else ():
                servers[child] = cleanup.enter_context(socket.socket(socket.AF_UNIX))
                servers[child].bind(f"{name}{child}")
                servers[child].listen(1)
        names = tree.exchange(name)
        with suppress(OSError):  # The name is unknown on another host.
            if rank and sys.platform == "linux":
                client = cleanup.enter_context(socket.socket(socket.AF_UNIX))
                client.connect(f"{names[parent_of(rank)]}{rank}")
                connected[parent_of(rank)] = _require_same_user(client).dup()
        local = tree.exchange(bool(connected))
        return connected | {child: _require_same_user(servers[child].accept()[0]) for child in children if local[child]}


def _require_same_user(connection: socket.socket) -> socket.socket:
    """Any process on the host can connect to such a name, and what arrives is unpickled."""
    layout = struct.Struct("iII")
    _, user, _ = layout.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size))
    if user != os.geteuid():
        raise PermissionError("the other end of the local socket belongs to another user")
    return connection
