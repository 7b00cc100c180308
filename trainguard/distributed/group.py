"""This rank's connection to the other ranks, and the collectives over it."""

import operator
import sys
import traceback
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from types import FrameType
from typing import Any

import torch.distributed as dist

from trainguard.compat.torch_.distributed import collectives_begun
from trainguard.distributed.checksums import text_digest
from trainguard.distributed.joining import Connection, Joining
from trainguard.distributed.links import Disconnected, Tree
from trainguard.distributed.store_channel import wait_until

ARRIVAL_TIMEOUT_SECONDS = 10.0
"""How long a rank waits for others that may never arrive. It then continues without them."""
LATE_JOIN_SECONDS = 2.0
"""A guard whose rank has begun to train needs only moments to join."""
TRAINING = "training"
_COMPARED_FRAMES = 6

_missed: set[str] = set()
"""The occasions at which some rank was absent last time. No rank waits there again."""


class Ranks:
    """With `alone`, or outside a distributed run, there is a single rank."""

    def __init__(self, *, alone: bool = False) -> None:
        self.rank, self.size = 0, 1
        if not alone and dist.is_available() and dist.is_initialized():
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._joining: Joining | None = None
        self._occasion = ""
        self._calls = self._collectives_at_join = 0
        self._meetings: Counter[str] = Counter()

    @property
    def connection(self) -> Connection | None:
        return None if self._joining is None else self._joining.connection

    @property
    def connected(self) -> bool:
        return (connection := self.connection) is not None and not connection.tree.is_disconnected

    @property
    def joining_error(self) -> Exception | None:
        return None if self._joining is None else self._joining.error

    def join(self, occasion: str = TRAINING, moment: int = 0, *, failed: bool = False) -> None:
        """Connect to the guards that give the same occasion and moment. Late ones join in the background."""
        if self.size > 1:
            self._occasion, self._collectives_at_join = occasion, collectives_begun()
            self._meetings.clear()
            self._joining = Joining(f"{occasion}/{moment}", self.rank, self.size, failed=failed)
            self._joining.wait(_arrival_timeout(occasion))

    def stop_joining(self) -> None:
        if self._joining is not None:
            self._joining.stop()
            (_missed.add if self.connection is None else _missed.discard)(self._occasion)

    def some_are_unguarded(self) -> bool:
        """Whether the others have taken part in a collective of the training code, and have still not all joined."""
        if self._joining is None or self.connection is not None or collectives_begun() == self._collectives_at_join:
            return False
        self._joining.wait(LATE_JOIN_SECONDS)
        return self.connection is None and self.joining_error is None

    def take_turn(self) -> bool:
        """Call it at each point where all ranks would vote. Whether all have joined; the same on every rank."""
        return self._joining is not None and self._joining.take_turn()

    def all_arrive(self, occasion: str) -> bool:
        """For a point that some ranks may never reach: whether all do, in time. All that ask get the same answer."""
        if self._joining is None or (connection := self.connection) is None or not self.connected:
            return False
        store, key, withdrawn = connection.store, self._meeting(occasion), f"withdrawn/{occasion}"
        try:
            everyone = store.add(f"{key}/present", 1) == self.size
            if not everyone:
                wait_until(lambda: store.check([key]) or store.check([withdrawn]), _arrival_timeout(occasion))
            everyone = store.compare_set(key, "", "all" if everyone else "some") == b"all"
            if not (everyone or store.check([withdrawn])):
                _missed.add(occasion)
        except RuntimeError:
            return False  # The store has gone down with its rank.
        return bool(everyone)

    def withdraw_from(self, occasions: Iterable[str]) -> None:
        """This rank will not arrive there again in this run."""
        if (connection := self.connection) is not None:
            with suppress(RuntimeError):  # The store has gone down with its rank.
                for occasion in occasions:
                    connection.store.set(f"withdrawn/{occasion}", "")

    def keep_store_for_others(self) -> None:
        """After the last collective through the store, which may live in rank 0's process."""
        if (connection := self.connection) is not None and connection.no_side_group:
            store, key = connection.store, self._meeting("leaving")
            with suppress(RuntimeError):
                store.add(key, 1)
                if self.rank == 0:
                    wait_until(lambda: store.add(key, 0) == self.size, ARRIVAL_TIMEOUT_SECONDS)

    def vote(self, values: list[int]) -> list[int]:
        """The maximum of each value over all ranks."""
        return self._tree().reduce(values, max) if self.size > 1 else values

    def total(self, values: list[int]) -> list[int]:
        """The sum of each value over all ranks."""
        return self._tree().reduce(values, operator.add) if self.size > 1 else values

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value. Its cost grows with the number of ranks, so it is not for every step."""
        return self._tree().exchange(value) if self.size > 1 else [value]

    def disconnect(self) -> None:
        """This rank will miss a collective. The others get `Disconnected` there, and do not wait."""
        if (connection := self.connection) is not None:
            connection.tree.disconnect()

    def position(self) -> int:
        """Grows with every collective that this rank enters, the run's or, while all take part, the guard's."""
        return collectives_begun() + (self._calls if self.connected else 0)

    def _tree(self) -> Tree:
        if (connection := self.connection) is None:
            raise Disconnected("the ranks have not all joined")
        self._calls += 1
        return connection.tree

    def _meeting(self, occasion: str) -> str:
        """A key that the ranks share if they arrive at the occasion between the same two turns."""
        assert self._joining is not None
        turn = f"meeting/{self._joining.turns}/"
        if not next(iter(self._meetings), turn).startswith(turn):
            self._meetings.clear()
        self._meetings[turn + occasion] += 1
        return f"{turn}{occasion}/{self._meetings[turn + occasion]}"


def calling_code() -> str:
    """An occasion that is equal on ranks that got here through the same lines of code."""
    frames = (pair for pair in traceback.walk_stack(sys._getframe()) if not _is_in_trainguard(pair[0]))
    return str(text_digest([(frame.f_code.co_name, line) for frame, line in islice(frames, _COMPARED_FRAMES)]))


def _is_in_trainguard(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("trainguard.")


def _arrival_timeout(occasion: str) -> float:
    return 0.0 if occasion in _missed else ARRIVAL_TIMEOUT_SECONDS
