"""The allocations and releases of a counted step, in their order."""

from collections import Counter
from collections.abc import Collection

HOST = -1
"""The device index of offloaded weights."""
_GPU_BLOCK = 512


class Block:
    """One storage. Each tensor that views it holds it, so it is released with the last of them."""

    __slots__ = ("_events", "number")

    def __init__(self, number: int, events: list[int]) -> None:
        self.number, self._events = number, events

    def __del__(self) -> None:
        self._events.append(~self.number)


class Ledger:
    def __init__(self, *, on_gpu: bool) -> None:
        self.sizes: list[int] = []
        self.devices: list[int] = []
        self.device = 0
        """The device of the next block."""
        self.is_spread = False
        """Whether any weight is on a device other than the first."""
        self._events: list[int] = []
        """The number of a block for its allocation, and that number's complement for its release."""
        self._rounding = _GPU_BLOCK if on_gpu else 1

    def allocate(self, size: int) -> Block:
        number = len(self.sizes)
        self.sizes.append(size + -size % self._rounding)
        self.devices.append(self.device)
        self._events.append(number)
        return Block(number, self._events)

    def cancel(self, blocks: Collection[int]) -> None:
        """As if they had never been allocated."""
        for number in blocks:
            self.sizes[number] = 0

    @property
    def now(self) -> int:
        return len(self._events)

    def held(self) -> Counter[int]:
        """By device, as are the results of `by_device` and `peaks`."""
        return self.peaks(self.now)

    def total(self, blocks: Collection[int]) -> int:
        return sum(self.sizes[number] for number in blocks)

    def by_device(self, blocks: Collection[int]) -> Counter[int]:
        totals = Counter[int]()
        for number in blocks:
            totals[self.devices[number]] += self.sizes[number]
        return totals

    def peaks(self, since: int, without: Collection[int] = ()) -> Counter[int]:
        held, most = Counter[int](), Counter[int]()
        for moment, event in enumerate(self._events):
            if (number := max(event, ~event)) not in without:
                device = self.devices[number]
                held[device] += self.sizes[number] if event >= 0 else -self.sizes[number]
                if moment < since or held[device] > most[device]:
                    most[device] = held[device]
        return most
