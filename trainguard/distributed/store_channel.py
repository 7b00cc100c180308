"""Findings that are sent through the process group's store, for ranks that cannot meet in a collective.

Any rank posts. Rank 0 reads the posts, and answers with the errors that end the run. No call here blocks in the store,
whose connection the training thread shares. All raise `RuntimeError` once the store is down.
"""

import json
import time
from collections.abc import Callable
from typing import Any

from trainguard.core.findings import Finding
from trainguard.render.json_report import plain

_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.05


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_PAUSE)
    return met


class StoreChannel:
    def __init__(self, store: Any, rank: int) -> None:
        self._store, self._rank = store, rank
        self._read = 0

    def post(self, findings: list[Finding]) -> int:
        """Returns the post's number."""
        number = int(self._store.add("posted", 1))
        self._store.set(f"post/{number}", _pack(self._rank, findings))
        return number

    def unread(self) -> list[tuple[int, list[Finding]]]:
        """The senders and findings of the posts since the last call."""
        posts = []
        while self._store.check([f"post/{self._read + 1}"]):
            self._read += 1
            posts.append(_unpack(self._store.get(f"post/{self._read}")))
        return posts

    def answer(self, errors: list[Finding]) -> None:
        self._store.set("answer", _pack(self._read, errors))

    def last_answer(self) -> tuple[int, list[Finding]]:
        """How many posts rank 0 has handled, and the errors that it has reported."""
        return _unpack(self._store.get("answer")) if self._store.check(["answer"]) else (0, [])

    def acknowledge(self) -> None:
        """The sender of a post has read its answer."""
        self._store.add("acknowledged", 1)

    def all_acknowledged(self) -> bool:
        return bool(self._store.add("acknowledged", 0) >= self._read)


def _pack(number: int, findings: list[Finding]) -> str:
    return json.dumps([number, [plain(vars(finding)) for finding in findings]])


def _unpack(text: bytes) -> tuple[int, list[Finding]]:
    number, findings = json.loads(text)
    return number, [Finding(**fields) for fields in findings]
