"""Finds the rank that the others wait for. It uses the store, and only once a rank is idle."""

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
# Below this, a stalled rank cannot be distinguished from a late watchdog thread.
MIN_STALL_SECONDS = 1.0
SHOWN_FRAMES = 12


def chosen_stall_seconds() -> float | None:
    text = os.environ.get("TRAINGUARD_STALL_SECONDS", "").strip()
    if not text:
        return None
    with suppress(ValueError):
        if MIN_STALL_SECONDS <= (seconds := float(text)) < math.inf:
            return seconds
    raise ValueError(
        f"TRAINGUARD_STALL_SECONDS must be a number of seconds, at least {MIN_STALL_SECONDS:g}, not {text!r}"
    )


def stall_seconds() -> float:
    scaled = max(MIN_STALL_SECONDS, default_timeout().total_seconds() * SHARE_OF_TIMEOUT)
    return chosen_stall_seconds() or min(STALL_SECONDS, scaled)


class StallWatch:
    """An idle rank posts its stack. One of the ranks that have been idle for the whole time reads all posts."""

    def __init__(self, ranks: Ranks, store: Any, watchdog: Watchdog, emit: Callable[[Stall], None]) -> None:
        self._ranks, self._store, self._watchdog, self._emit = ranks, store, watchdog, emit
        self._timeout = default_timeout().total_seconds()
        self._seconds = stall_seconds()
        self._posted: tuple[int, int, bool] | None = None
        self._searched: tuple[int, int] | None = None
        self._saved = -math.inf

    def leave(self) -> None:
        """What a rank does between guarded loops is unknown, and is often saving."""
        with suppress(RuntimeError):
            self.announce(saving=True)

    def tick(self) -> None:
        watchdog = self._watchdog
        quarters = int(4 * watchdog.idle / self._seconds)
        if quarters < 2:
            if self._posted is not None:
                self._posted = None
                self.announce()
            return
        if watchdog.is_saving():
            self._saved = time.monotonic()
        saving = time.monotonic() - self._saved < self._seconds / 2
        if self._posted != (state := (watchdog.position, quarters, saving)):
            self._posted = state
            stack = [(frame, frame.f_lineno) for frame in reversed(watchdog.frames())]
            self.announce(saving=saving, stack=_shown(stack), location=innermost_line(stack, prefer_user_code=True))
        if quarters >= 4 and self._searched != (turn := (watchdog.position, quarters // 2)):
            self._searched = turn
            if self._is_first(f"ask/{turn}"):
                self._find_stalled_ranks()

    def announce(self, **state: Any) -> None:
        self._store.set(f"at/{self._ranks.rank}", json.dumps({"position": self._watchdog.position, **state}))

    def _is_first(self, key: str) -> bool:
        return bool(self._store.add(key, 1) == 1)

    def _find_stalled_ranks(self) -> None:
        if not (suspects := self._furthest_behind()[0]):
            return
        time.sleep(2 * TICK_SECONDS)  # A rank that has just made progress may not have posted that yet.
        last, waiting = self._furthest_behind()
        if last.keys() != suspects.keys():
            return
        state = last[min(last)]
        if self._is_first(f"reported/{state['position']}/{min(last)}"):
            stack = tuple(state.get("stack", ()))
            self._emit(Stall(tuple(last), waiting, self._watchdog.idle, self._timeout, stack, state.get("location")))

    def _furthest_behind(self) -> tuple[dict[int, Any], int]:
        """The ranks that are furthest behind this one and not saving, and how many are ahead of them."""
        store, keys = self._store, [f"at/{rank}" for rank in range(self._ranks.size)]
        if not store.check(keys):
            return {}, 0  # Some rank has not begun this run.
        states = [json.loads(text) for text in store.multi_get(keys)]
        behind = {rank: state for rank, state in enumerate(states) if state["position"] < self._watchdog.position}
        if not behind or any(state.get("saving") for state in behind.values()):
            return {}, 0
        # A rank that does not respond has an old position. Of those that do, all but the last may be waiting too.
        last = {rank: state for rank, state in behind.items() if "stack" not in state}
        if not last:
            lowest = min(state["position"] for state in behind.values())
            last = {rank: state for rank, state in behind.items() if state["position"] == lowest}
        return last, len(states) - len(last)


def _shown(stack: list[tuple[FrameType, int]]) -> list[str]:
    """The innermost calls, without trainguard's wrappers."""
    calls = [(f.f_code, line) for f, line in stack if not str(f.f_globals.get("__name__")).startswith("trainguard.")]
    return [f"{place(code.co_filename, line)} in {code.co_name}" for code, line in calls[-SHOWN_FRAMES:]]
