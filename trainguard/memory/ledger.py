"""The allocations and releases of a counted step, in their order."""

from collections.abc import Collection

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
        self._events: list[int] = []
        """The number of a block for its allocation, and that number's complement for its release."""
        self._rounding = _GPU_BLOCK if on_gpu else 1

    def allocate(self, size: int) -> Block:
        number = len(self.sizes)
        self.sizes.append(size + -size % self._rounding)
        self._events.append(number)
        return Block(number, self._events)

    def cancel(self, blocks: Collection[int]) -> None:
        """As if they had never been allocated."""
        for number in blocks:
            self.sizes[number] = 0

    @property
    def now(self) -> int:
        return len(self._events)

    @property
    def held(self) -> int:
        return sum(self.sizes[event] if event >= 0 else -self.sizes[~event] for event in self._events)

    def total(self, blocks: Collection[int]) -> int:
        return sum(self.sizes[number] for number in blocks)

    def peak(self, since: int, without: Collection[int] = ()) -> int:
        held = most = 0
        for moment, event in enumerate(self._events):
            if (number := max(event, ~event)) not in without:
                held += self.sizes[number] if event >= 0 else -self.sizes[number]
                most = held if moment < since else max(most, held)
        return most
