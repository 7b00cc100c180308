"""How the ranks talk: a vote beside the run's own group, and the process group's store for a rank that cannot vote."""

import itertools
import operator
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from trainguard.compat.torch_.distributed import collectives_begun, default_store, default_timeout
from trainguard.distributed import links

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
            self._group = dist.new_group(backend="gloo", timeout=default_timeout())
            _side_groups[dist.group.WORLD] = self._group, *links.connect(self._group, self.exchange)
        self._group, self._parent, self._children = _side_groups[dist.group.WORLD]
        self.store = dist.PrefixStore(f"trainguard/{next(_runs)}", default_store())

    def vote(self, values: list[int]) -> list[int]:
        """The largest of each value over all ranks."""
        return self._reduce(values, max) if self.size > 1 else values

    def total(self, values: list[int]) -> list[int]:
        """The sum of each value over all ranks."""
        return self._reduce(values, operator.add) if self.size > 1 else values

    def position(self) -> int:
        """Grows with every collective that this rank enters, the run's or the guard's."""
        return self._calls + collectives_begun(except_on=self._group)

    def _reduce(self, values: list[int], combine: Callable[[int, int], int]) -> list[int]:
        """Gloo reduces around a ring, one hop a rank. Up and down a tree, a rank talks to three others at most."""
        self._calls += 1
        if self.size == 2 and (other := self._parent or self._children[0]).local:
            other.send(values)  # It does not block, so the later of the two ranks never waits.
            return list(map(combine, values, other.receive(len(values))))
        for child in self._children:
            values = list(map(combine, values, child.receive(len(values))))
        if self._parent is not None:
            self._parent.send(values)
            values = self._parent.receive(len(values))
        for child in self._children:
            child.send(values)
        return values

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
