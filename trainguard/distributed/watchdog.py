"""A thread that keeps running while its rank waits in a collective, and measures how long the rank is idle."""

import atexit
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType

from trainguard.compat.torch_.distributed import writes_checkpoint

TICK_SECONDS = 0.2


class Watchdog:
    """The training thread does nothing for it: progress is read from the backends' counts of collectives."""

    def __init__(self, count: Callable[[], int]) -> None:
        self._count, self._origin = count, count()
        self.position = 0
        """The number of collectives that this rank has entered. Ranks that are at the same point agree on it."""
        self._moved = time.monotonic()
        self._watched = threading.get_ident()
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def idle(self) -> float:
        return time.monotonic() - self._moved

    def frames(self) -> list[FrameType]:
        """Innermost first."""
        innermost = sys._current_frames().get(self._watched)
        return [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []

    def is_saving(self) -> bool:
        return any(map(writes_checkpoint, self.frames()))

    def start(self, tick: Callable[[], None]) -> None:
        """Watch the calling thread."""
        self.stop()
        self._watched, self._moved, self._stopped = threading.get_ident(), time.monotonic(), threading.Event()
        self._thread = threading.Thread(target=self._run, args=(tick, self._stopped), name="trainguard", daemon=True)
        self._thread.start()
        atexit.register(self.stop)  # A thread that is inside torch when the interpreter ends aborts the process.

    def stop(self) -> None:
        thread, self._thread = self._thread, None
        if thread is not None:
            atexit.unregister(self.stop)
            self._stopped.set()
            if thread is not threading.current_thread():
                thread.join(5 * TICK_SECONDS)

    def _run(self, tick: Callable[[], None], stopped: threading.Event) -> None:
        while not stopped.wait(TICK_SECONDS):
            if (position := self._count() - self._origin) != self.position:
                self.position, self._moved = position, time.monotonic()
            try:
                tick()
            except RuntimeError:
                return  # The store has gone down with the rank that held it.
