"""Finds the other ranks' guards through the store, in a thread, so that a late or unguarded rank blocks no one.

The store may have outlived an elastic restart, and no variable counts the restarts equally on all nodes. So rank 0
draws a random key prefix for each run, and a rank trusts a prefix only once rank 0 has counted its registration.
"""

import atexit
import threading
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from trainguard.compat.torch_.distributed import default_store, default_timeout
from trainguard.distributed.links import StoreLink, Tree
from trainguard.distributed.side_group import side_group

_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.25


@dataclass(frozen=True)
class Connection:
    """What all ranks have agreed on."""

    store: Any
    tree: Tree
    first_turn: int
    """This many turns pass without a vote, because some rank had passed them when the last rank joined."""
    no_side_group: str | None
    """Why `tree` goes through the store, if it does."""
    failed_rank: int | None
    """A rank whose guard could not be set up."""


class Joining:
    def __init__(self, occasion: str, rank: int, size: int, *, failed: bool) -> None:
        self._rank, self._size, self._failed = rank, size, failed
        self._store, self._name_key = default_store(), f"trainguard/name/{size}/{occasion}"
        self.connection: Connection | None = None
        self.error: Exception | None = None
        self.turns = 0
        self._agreeing, self._stopped = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="trainguard-joining", daemon=True)
        self._thread.start()
        atexit.register(self.stop)  # A thread that is inside torch when the interpreter ends aborts the process.

    def wait(self, seconds: float) -> None:
        """Wait at most this long for the other ranks to arrive, and then until they have agreed."""
        self._thread.join(seconds)
        with self._agreeing:
            pass

    def take_turn(self) -> bool:
        """Whether all ranks vote at this turn."""
        with self._agreeing:
            self.turns += 1
            return self.connection is not None and self.turns > self.connection.first_turn

    def stop(self) -> None:
        atexit.unregister(self.stop)
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        try:
            if (store := self._register() if self._rank else self._await_registrations()) is not None:
                with self._agreeing:
                    self.connection = self._agree(store)
        except Exception as error:
            self.error = error

    def _await_registrations(self) -> Any | None:
        """On rank 0. Returns the run's prefix of the store, once all ranks have registered."""
        store = None
        for _ in self._polls():
            if store is None or store.check(["outcome"]):  # A rank that had registered has left.
                store = self._prefixed(name := uuid.uuid4().hex)
                self._store.set(self._name_key, name)
            if store.add("registrations", 0) == self._size - 1 and store.compare_set("outcome", "", "all") == b"all":
                return store
        if store is not None:
            store.set("outcome", "some")
        return None

    def _register(self) -> Any | None:
        """On the other ranks. A prefix under which this rank is already registered belongs to an earlier run."""
        name, store = None, None
        for _ in self._polls():
            if store is not None and store.check(["outcome"]) and store.get("outcome") == b"all":
                return store
            if self._store.check([self._name_key]) and (latest := self._store.get(self._name_key).decode()) != name:
                name, store = latest, self._prefixed(latest)
                if store.add(f"registered/{self._rank}", 1) == 1:
                    store.add("registrations", 1)
                else:
                    store = None
        return store if store is not None and store.compare_set("outcome", "", "some") == b"all" else None

    def _agree(self, store: Any) -> Connection:
        seconds = default_timeout().total_seconds()
        store_tree = Tree(self._rank, self._size, lambda rank: StoreLink(rank, seconds, store, self._rank))
        try:
            first_turn, failed_rank = store_tree.reduce([self.turns, self._rank if self._failed else -1], max)
            if failed_rank >= 0:
                return Connection(store, store_tree, first_turn, None, failed_rank)
            side = side_group(store, store_tree)
        except Exception:
            store_tree.disconnect()
            raise
        return Connection(store, side.tree or store_tree, first_turn, side.failure, None)

    def _prefixed(self, name: str) -> Any:
        return dist.PrefixStore(f"trainguard/{name}", self._store)

    def _polls(self) -> Iterator[None]:
        pause = 0.0
        while not self._stopped.wait(pause):
            yield
            pause = min(max(1.3 * pause, _FIRST_PAUSE), _LONGEST_PAUSE)
