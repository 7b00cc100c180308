"""How the ranks talk: a vote on a gloo side group, and the process group's store for a rank that cannot vote."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from trainguard.compat.torch_.distributed import collectives_begun, default_store, default_timeout

# Ranks that share a gradient norm come within moments of each other.
BARRIER_TIMEOUT = timedelta(seconds=10)

_runs = itertools.count()
_side_groups: dict[Any, Any] = {}


class Ranks:
    """Creating one is a collective. With `alone`, or outside a distributed run, there is a single rank."""

    def __init__(self, *, alone: bool = False) -> None:
        self.rank, self.size = 0, 1
        self._calls = 0
        if alone or not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
            return
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        if dist.group.WORLD not in _side_groups:
            # gloo works on CPU memory, so a vote never waits for a GPU.
            _side_groups.clear()
            _side_groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=default_timeout())
        self._group = _side_groups[dist.group.WORLD]
        self.store = dist.PrefixStore(f"trainguard/{next(_runs)}", default_store())

    def vote(self, values: list[int]) -> list[int]:
        """The largest of each value over all ranks."""
        return self._reduce(values, torch.maximum) if self.size > 1 else values

    def total(self, values: list[int]) -> list[int]:
        """The sum of each value over all ranks."""
        return self._reduce(values, torch.add) if self.size > 1 else values

    def position(self) -> int:
        """Grows with every collective that this rank enters, the run's or the guard's."""
        return self._calls + collectives_begun(except_on=self._group)

    def _reduce(self, values: list[int], combine: Callable[..., torch.Tensor]) -> list[int]:
        self._calls += 1
        own = torch.tensor(values, dtype=torch.int64, device="cpu")
        if self.size == 2:
            # One message each way, from this thread. An all-reduce takes several, and wakes a worker thread for them.
            other = torch.empty_like(own)
            sent = dist.isend(own, 1 - self.rank, self._group)
            dist.recv(other, 1 - self.rank, self._group)
            sent.wait()  # type: ignore[union-attr]
            return combine(own, other).tolist()
        # Gloo reduces around a ring, one hop a rank. Up and down a binary tree, a rank talks to three others at most.
        children = range(2 * self.rank + 1, min(2 * self.rank + 3, self.size))
        received = torch.empty_like(own)
        for child in children:
            dist.recv(received, child, self._group)
            own = combine(own, received)
        if self.rank > 0:
            dist.send(own, (self.rank - 1) // 2, self._group)
            dist.recv(own, (self.rank - 1) // 2, self._group)
        for child in children:
            dist.send(own, child, self._group)
        return own.tolist()

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value. Its cost grows with the number of ranks, so it is not for every step."""
        values = [value] * self.size
        if self.size > 1:
            self._calls += 1
            dist.all_gather_object(values, value, self._group)
        return values

    def barrier_with_timeout(self, occasion: str) -> bool:
        """Whether every rank calls this for the occasion in time. All that call get the same answer."""
        if self.size == 1:
            return False
        answer = f"barrier/{occasion}/answer"
        try:
            everyone = self.store.add(f"barrier/{occasion}/present", 1) == self.size
            if not everyone:
                with suppress(RuntimeError):
                    self.store.wait([answer], BARRIER_TIMEOUT)
            return bool(self.store.compare_set(answer, "", "all" if everyone else "some") == b"all")
        except RuntimeError:
            return False  # The store has gone down with its rank.
