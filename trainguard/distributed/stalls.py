"""Finds the rank that the others wait for. It talks through the store, and only once a rank has stood still."""

import json
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from trainguard.checks.ranks.facts import Stall
from trainguard.compat.torch_.distributed import default_timeout
from trainguard.distributed.group import Ranks
from trainguard.distributed.watchdog import TICK_SECONDS, Watchdog
from trainguard.inspection.source import innermost_line, place

# Longer than a slow shard download or a restart of the loader's workers, and far from the default timeout of 30 min.
STALL_SECONDS = 120.0
SHARE_OF_TIMEOUT = 0.25
# Below this, the threads of different ranks cannot be told from late ones.
LEAST_SECONDS = 1.0
SHOWN_FRAMES = 12


def chosen_stall_seconds() -> float | None:
    text = os.environ.get("TRAINGUARD_STALL_SECONDS", "").strip()
    if not text:
        return None
    with suppress(ValueError):
        if LEAST_SECONDS <= (seconds := float(text)) < math.inf:
            return seconds
    raise ValueError(f"TRAINGUARD_STALL_SECONDS must be a number of seconds, at least {LEAST_SECONDS:g}, not {text!r}")


def stall_seconds() -> float:
    scaled = max(LEAST_SECONDS, default_timeout().total_seconds() * SHARE_OF_TIMEOUT)
    return chosen_stall_seconds() or min(STALL_SECONDS, scaled)


class StallWatch:
    """A rank that stands still says where. One of those that have stood for the whole time reads what all have said."""

    def __init__(self, ranks: Ranks, store: Any, watchdog: Watchdog, emit: Callable[[Stall], None]) -> None:
        self._ranks, self._store, self._watchdog, self._emit = ranks, store, watchdog, emit
        self._timeout = default_timeout().total_seconds()
        self._seconds = stall_seconds()
        self._said: tuple[int, int, bool] | None = None
        self._asked: tuple[int, int] | None = None
        self._saved = -math.inf

    def leave(self) -> None:
        """What a rank does between guarded loops is not known, and is often saving."""
        with suppress(RuntimeError):
            self.announce(excused=True)

    def tick(self) -> None:
        watchdog = self._watchdog
        quarters = int(4 * watchdog.idle / self._seconds)
        if quarters < 2:
            if self._said is not None:
                self._said = None
                self.announce()
            return
        if watchdog.is_saving():
            self._saved = time.monotonic()
        excused = time.monotonic() - self._saved < self._seconds / 2
        if self._said != (state := (watchdog.position, quarters, excused)):
            self._said = state
            stack = [(frame, frame.f_lineno) for frame in reversed(watchdog.frames())]
            self.announce(excused=excused, stack=_shown(stack), location=innermost_line(stack, prefer_user_code=True))
        if quarters >= 4 and self._asked != (turn := (watchdog.position, quarters // 2)):
            self._asked = turn
            if self._is_first(f"ask/{turn}"):
                self._inquire()

    def announce(self, **state: Any) -> None:
        self._store.set(f"at/{self._ranks.rank}", json.dumps({"position": self._watchdog.position, **state}))

    def _is_first(self, matter: str) -> bool:
        return bool(self._store.add(matter, 1) == 1)

    def _inquire(self) -> None:
        if not (suspects := self._last()[0]):
            return
        time.sleep(2 * TICK_SECONDS)  # One that has just moved on has yet to say so.
        last, waiting = self._last()
        if last.keys() != suspects.keys():
            return
        state = last[min(last)]
        if self._is_first(f"told/{state['position']}/{min(last)}"):
            stack = tuple(state.get("stack", ()))
            self._emit(Stall(tuple(last), waiting, self._watchdog.idle, self._timeout, stack, state.get("location")))

    def _last(self) -> tuple[dict[int, Any], int]:
        """The ranks that are furthest behind this one with no excuse, and how many are ahead of them."""
        store, keys = self._store, [f"at/{rank}" for rank in range(self._ranks.size)]
        if not store.check(keys):
            return {}, 0  # Some rank has not begun this run.
        states = [json.loads(text) for text in store.multi_get(keys)]
        behind = {rank: state for rank, state in enumerate(states) if state["position"] < self._watchdog.position}
        if not behind or any(state.get("excused") for state in behind.values()):
            return {}, 0
        # A rank that does not answer has an old position. Of those that do, all but the last may be waiting too.
        last = {rank: state for rank, state in behind.items() if "stack" not in state}
        if not last:
            lowest = min(state["position"] for state in behind.values())
            last = {rank: state for rank, state in behind.items() if state["position"] == lowest}
        return last, len(states) - len(last)


def _shown(stack: list[tuple[FrameType, int]]) -> list[str]:
    """The innermost calls, without the guard's own wrappers."""
    calls = [(f.f_code, line) for f, line in stack if not str(f.f_globals.get("__name__")).startswith("trainguard.")]
    return [f"{place(code.co_filename, line)} in {code.co_name}" for code, line in calls[-SHOWN_FRAMES:]]
