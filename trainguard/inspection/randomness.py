"""Saves and restores the global random number generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from trainguard.compat.torch_.devices import generators_in_use


class RandomState:
    def __init__(self, *, devices: bool = False) -> None:
        self._python = random.getstate()
        self._numpy = np.random.get_state()
        self._torch = torch.get_rng_state()
        self._devices = [(each, each.get_state()) for each in generators_in_use()] if devices else []

    def has_moved(self) -> bool:
        """Whether a random number has been generated on the CPU since this state was saved."""
        now = RandomState()
        same_numpy = all(map(np.array_equal, now._numpy, self._numpy))
        return not (now._python == self._python and same_numpy and torch.equal(now._torch, self._torch))

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        for generator, state in self._devices:
            generator.set_state(state)


@contextmanager
def randomness_kept(*, devices: bool = True) -> Iterator[None]:
    state = RandomState(devices=devices)
    try:
        yield
    finally:
        state.restore()
