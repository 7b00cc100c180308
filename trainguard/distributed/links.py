"""The only code that sends to another rank and waits for it: links between neighbours in a binary tree of the ranks.

Gloo reduces around a ring, one hop a rank. Up and down a tree, a rank talks to three others at most.

At 1,024 ranks a vote thus takes 10 hops each way instead of 2 x 1,023. It has run on at most four ranks.
"""

import pickle
import socket
from array import array
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch

from trainguard.distributed.store_channel import wait_until

_HEADER_BYTES = 8
_FRAME_BYTES = 256
"""Gloo must know a message's size before it arrives, so each begins with a frame of one size. A vote fits into it."""


class Disconnected(RuntimeError):
    """A rank has left, has not arrived in time, or has sent an unexpected message."""


class Link:
    """Carries messages to and from one rank. An empty one means that its sender has disconnected."""

    def __init__(self, rank: int, seconds: float) -> None:
        self.rank, self.seconds = rank, seconds

    def send(self, message: bytes) -> None:
        raise NotImplementedError

    def receive(self) -> bytes:
        raise NotImplementedError

    def flush(self) -> None:
        """Wait until all pending sends have completed."""

    def disconnect(self) -> None:
        self.send(b"")


class SocketLink(Link):
    """Within one Linux host. It is faster than gloo, where each message has to wake a thread."""

    def __init__(self, rank: int, seconds: float, connection: socket.socket) -> None:
        super().__init__(rank, seconds)
        connection.settimeout(seconds)
        self._socket, self._reader = connection, connection.makefile("rb")

    def send(self, message: bytes) -> None:
        with suppress(OSError):  # The next `receive` detects the failure.
            self._socket.sendall(_header(message) + message)

    def receive(self) -> bytes:
        return self._reader.read(int.from_bytes(self._reader.read(_HEADER_BYTES), "little"))

    def disconnect(self) -> None:
        self._socket.shutdown(socket.SHUT_RDWR)  # Closing is not enough, as loader workers hold copies of it.
        self._reader.close()
        self._socket.close()


class GlooLink(Link):
    """Gloo works on CPU memory, so a message never waits for a GPU."""

    def __init__(self, rank: int, seconds: float, group: Any) -> None:
        super().__init__(rank, seconds)
        self._group = group
        self._sending: list[Any] = []

    def send(self, message: bytes) -> None:
        data = (_header(message) + message).ljust(_FRAME_BYTES)
        for part in filter(None, (data[:_FRAME_BYTES], data[_FRAME_BYTES:])):
            self._sending.append(self._group.send([_tensor(bytearray(part))], self.rank, 0))

    def receive(self) -> bytes:
        data = self._read(_FRAME_BYTES)
        end = _HEADER_BYTES + int.from_bytes(data[:_HEADER_BYTES], "little")
        if end > _FRAME_BYTES:
            data += self._read(end - _FRAME_BYTES)
        return data[_HEADER_BYTES:end]

    def flush(self) -> None:
        while self._sending:
            self._sending.pop(0).wait(timedelta(seconds=self.seconds))

    def _read(self, count: int) -> bytes:
        buffer = bytearray(count)
        self._group.recv([_tensor(buffer)], self.rank, 0).wait(timedelta(seconds=self.seconds))
        return bytes(buffer)


class StoreLink(Link):
    """Through the process group's store. It works wherever the run does, and is too slow for every step."""

    def __init__(self, rank: int, seconds: float, store: Any, this_rank: int) -> None:
        super().__init__(rank, seconds)
        self._store, self._this_rank = store, this_rank
        self._sent = self._received = 0

    def send(self, message: bytes) -> None:
        self._sent += 1
        self._store.set(f"message/{self._this_rank}/{self.rank}/{self._sent}", message)

    def receive(self) -> bytes:
        self._received += 1
        key = f"message/{self.rank}/{self._this_rank}/{self._received}"
        return self._store.get(key) if wait_until(lambda: self._store.check([key]), self.seconds) else b""


def parent_of(rank: int) -> int:
    return (rank - 1) // 2


def children_of(rank: int, size: int) -> range:
    return range(2 * rank + 1, min(2 * rank + 3, size))


class Tree:
    """One rank's links. After any failure it disconnects, and so in turn does every rank that waits for it."""

    def __init__(self, rank: int, size: int, link_to: Callable[[int], Link]) -> None:
        self.rank, self.size, self.is_disconnected = rank, size, False
        self._parent = link_to(parent_of(rank)) if rank else None
        self._children = [link_to(child) for child in children_of(rank, size)]
        self._links = self._children if self._parent is None else [self._parent, *self._children]

    def reduce(self, values: list[int], combine: Callable[[int, int], int]) -> list[int]:
        def merge(local: bytes, other: bytes) -> bytes:
            if len(local) != len(other):
                raise Disconnected("the ranks are at different votes")
            return array("q", map(combine, array("q", local), array("q", other))).tobytes()

        return array("q", self._combine(array("q", values).tobytes(), merge)).tolist()

    def exchange(self, value: Any) -> list[Any]:
        def merge(local: bytes, other: bytes) -> bytes:
            return pickle.dumps(pickle.loads(local) | pickle.loads(other))

        everyone = pickle.loads(self._combine(pickle.dumps({self.rank: value}), merge, small=False))
        return [everyone[rank] for rank in range(self.size)]

    def disconnect(self) -> None:
        links, self.is_disconnected = [] if self.is_disconnected else self._links, True
        for link in links:
            with suppress(OSError, RuntimeError):
                link.disconnect()

    def _combine(self, message: bytes, merge: Callable[[bytes, bytes], bytes], *, small: bool = True) -> bytes:
        if self.is_disconnected:
            raise Disconnected("this rank has disconnected")
        try:
            if small and self.size == 2 and type(other := self._links[0]) is SocketLink:
                other.send(message)  # It does not block, so the later of the two ranks never waits.
                return merge(message, _next_from(other))
            for child in self._children:
                message = merge(message, _next_from(child))
            if self._parent is not None:
                self._parent.send(message)
                message = _next_from(self._parent)
            for child in self._children:
                child.send(message)
            for link in self._links:
                link.flush()
        except BaseException as error:
            self.disconnect()
            if isinstance(error, Exception):
                raise Disconnected(str(error)) from error
            raise
        return message


def _next_from(link: Link) -> bytes:
    if not (message := link.receive()):
        raise Disconnected(f"rank {link.rank} has left")
    return message


def _header(message: bytes) -> bytes:
    return len(message).to_bytes(_HEADER_BYTES, "little")


def _tensor(buffer: bytearray) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)
