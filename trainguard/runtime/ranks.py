"""How the ranks talk: a vote on a gloo side group, and the process group's store for a rank that cannot vote."""

import itertools
import json
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from types import TracebackType
from typing import Any

import torch
import torch.distributed as dist

from trainguard.compat.distributed import default_store, default_timeout
from trainguard.findings import Finding, TrainGuardError
from trainguard.render.json_report import plain

_POLL_SECONDS = 0.2
_PATIENCE_SECONDS = 5.0
_runs = itertools.count()
_side_groups: dict[Any, Any] = {}


class Ranks:
    """Creating one is a collective. With `alone`, or outside a distributed run, there is a single rank."""

    def __init__(self, *, alone: bool = False) -> None:
        self.rank, self.size = 0, 1
        self._listening: threading.Event | None = None
        if alone or not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
            return
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        if dist.group.WORLD not in _side_groups:
            # gloo works on CPU memory, so a vote never waits for a GPU.
            _side_groups.clear()
            _side_groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=default_timeout())
        self._group = _side_groups[dist.group.WORLD]
        self.store = dist.PrefixStore(f"trainguard/{next(_runs)}", default_store())
        self._read = 0

    def vote(self, values: list[int]) -> list[int]:
        """The largest of each value over all ranks."""
        if self.size == 1:
            return values
        ballot = torch.tensor(values, dtype=torch.int64, device="cpu")
        dist.all_reduce(ballot, dist.ReduceOp.MAX, self._group)
        return ballot.tolist()

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value. Its cost grows with the number of ranks, so it is for news, not for every step."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._group)
        return values

    def post(self, findings: list[Finding]) -> int:
        """Leave findings for ranks that are waiting in some other collective. Returns the message's number."""
        number = self.store.add("posted", 1)
        self.store.set(f"post/{number}", json.dumps([self.rank, [plain(vars(finding)) for finding in findings]]))
        return number

    def unread(self) -> list[Finding]:
        """What other ranks have posted since the last call. The store may have gone down with them."""
        findings: list[Finding] = []
        try:
            while self.store.check([f"post/{self._read + 1}"]):
                self._read += 1
                rank, posted = json.loads(self.store.get(f"post/{self._read}"))
                findings += [Finding(**fields) for fields in posted if rank != self.rank]
        except RuntimeError:
            pass
        return findings

    def acknowledge(self) -> None:
        self.store.set("heard", str(self._read))

    def was_heard(self, number: int) -> bool:
        """Wait a short while for rank 0 to print and save a message: the launcher kills it once any rank exits."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        try:
            self.store.wait(["heard"], timedelta(seconds=_PATIENCE_SECONDS))
            while int(self.store.get("heard")) < number and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS / 4)
        except RuntimeError:
            return False
        return True

    def listen(self, poll: Callable[[], None]) -> None:
        """Call `poll` every so often from a thread, until `stop_listening`."""
        self.stop_listening()
        stopped = self._listening = threading.Event()

        def run() -> None:
            while not stopped.wait(_POLL_SECONDS):
                poll()

        threading.Thread(target=run, name="trainguard", daemon=True).start()

    def stop_listening(self) -> None:
        if self._listening is not None:
            self._listening.set()


def exit_without_traceback(error: TrainGuardError) -> None:
    """Its diagnosis has been printed once; if nobody catches it, no rank is to print it again."""
    usual = sys.excepthook

    def hook(kind: type[BaseException], value: BaseException, traceback: TracebackType | None) -> None:
        if value is not error:
            usual(kind, value, traceback)

    sys.excepthook = hook
