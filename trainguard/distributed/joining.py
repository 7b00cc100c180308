"""Finds the other ranks' guards through the store, in a thread, so that a late or unguarded rank holds nobody up.

The store may have outlived an elastic restart, and no variable counts the restarts alike on all nodes. So rank 0 draws
a new name for each run, all keys lie under it, and a rank trusts a name only once rank 0 has counted its signature.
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
    """So many turns pass without a vote, as some rank was beyond them when the last one came."""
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
        """For so long at most for the others to come, and then until they have agreed."""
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
            if (store := self._sign() if self._rank else self._call_roll()) is not None:
                with self._agreeing:
                    self.connection = self._agree(store)
        except Exception as error:
            self.error = error

    def _call_roll(self) -> Any | None:
        """On rank 0. Returns the run's part of the store, once all have signed."""
        store = None
        for _ in self._polls():
            if store is None or store.check(["roll"]):  # A rank that had signed has left.
                store = self._part(name := uuid.uuid4().hex)
                self._store.set(self._name_key, name)
            if store.add("signatures", 0) == self._size - 1 and store.compare_set("roll", "", "all") == b"all":
                return store
        if store is not None:
            store.set("roll", "some")
        return None

    def _sign(self) -> Any | None:
        """On the other ranks. A name that this rank's number has signed before is of an earlier run."""
        name, store = None, None
        for _ in self._polls():
            if store is not None and store.check(["roll"]) and store.get("roll") == b"all":
                return store
            if self._store.check([self._name_key]) and (latest := self._store.get(self._name_key).decode()) != name:
                name, store = latest, self._part(latest)
                if store.add(f"signature/{self._rank}", 1) == 1:
                    store.add("signatures", 1)
                else:
                    store = None
        return store if store is not None and store.compare_set("roll", "", "some") == b"all" else None

    def _agree(self, store: Any) -> Connection:
        seconds = default_timeout().total_seconds()
        slow = Tree(self._rank, self._size, lambda rank: StoreLink(rank, seconds, store, self._rank))
        try:
            first_turn, failed_rank = slow.reduce([self.turns, self._rank if self._failed else -1], max)
            if failed_rank >= 0:
                return Connection(store, slow, first_turn, None, failed_rank)
            side = side_group(store, slow)
        except Exception:
            slow.hang_up()
            raise
        return Connection(store, side.tree or slow, first_turn, side.failure, None)

    def _part(self, name: str) -> Any:
        return dist.PrefixStore(f"trainguard/{name}", self._store)

    def _polls(self) -> Iterator[None]:
        pause = 0.0
        while not self._stopped.wait(pause):
            yield
            pause = min(max(1.3 * pause, _FIRST_PAUSE), _LONGEST_PAUSE)
