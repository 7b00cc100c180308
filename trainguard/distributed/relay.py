"""Sends findings to rank 0, and its errors back, while some ranks may be blocked in a collective of the model.

If rank 0 does not answer in time, the rank that found the fault prints it. If rank 0 hosts the store and itself fails
in a forward pass, the others end with the backend's error, as they do when a rank is killed.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from trainguard.checks.ranks.facts import Stall
from trainguard.core.findings import Finding
from trainguard.distributed.group import Ranks
from trainguard.distributed.stalls import StallWatch
from trainguard.distributed.store_channel import StoreChannel, wait_until
from trainguard.distributed.watchdog import Watchdog
from trainguard.engine.log import log_finding
from trainguard.engine.reporter import Reporter

# Ranks hit a common fault at about the same time. Rank 0 waits this long for the others before it reports.
GATHER_SECONDS = 1.0
# Time for rank 0 to print and save: the launcher kills it once any rank exits.
ANSWER_TIMEOUT_SECONDS = 5.0
# A rank that is idle for this long checks whether the run has failed. If so, it exits after the same time again.
STUCK_SECONDS = 5.0


class FindingRelay:
    def __init__(self, ranks: Ranks, store: Any, reporter: Reporter) -> None:
        self._ranks, self._store, self._reporter = ranks, store, reporter
        self._channel, self._watchdog = StoreChannel(store, ranks.rank), Watchdog(ranks.position)
        self._stalls: StallWatch | None = None
        self._reading = threading.RLock()
        self._senders: set[int] = set()
        self._handled_answer = 0
        """The number of the last answer for which this rank has raised."""
        self._next_check = STUCK_SECONDS
        self._failed_since: float | None = None

    def open(self) -> None:
        if self._handled_answer:  # The error was caught, and later answers about it must not end this loop.
            self._handled_answer = self._last_answer()[0]
            self._senders.clear()
        if self._stalls is not None:
            self._stalls.announce()
        self._watchdog.start(self._tick)

    def close(self, *, ended: bool) -> None:
        self._watchdog.stop()
        if ended and self._stalls is not None:  # After a failure the store may be down, and torch says so at length.
            self._stalls.leave()

    def watch_for_stalls(self, emit: Callable[[Stall], None]) -> None:
        if self._stalls is None:
            stalls = StallWatch(self._ranks, self._store, self._watchdog, emit)
            stalls.announce()
            self._stalls = stalls

    def warn(self, findings: list[Finding]) -> None:
        """Called in the watchdog's thread. Rank 0 may be the stalled rank."""
        if self._ranks.rank == 0:
            self._reporter.pending.receive(findings)
            self._reporter.flush()
        elif not self._send(findings):
            for finding in findings:
                log_finding(finding)

    def send_final(self, local: list[Finding]) -> list[Finding]:
        """Send this rank's findings before it exits. Returns the errors that rank 0 has reported."""
        if self._ranks.rank == 0:
            with suppress(RuntimeError):
                if local:
                    self._channel.post([])
                    self._channel.acknowledge()
                self._read()
                if self._reporter.pending.errors():
                    # The store may live in this process.
                    wait_until(self._channel.all_acknowledged, GATHER_SECONDS)
            self._reporter.flush()
        answer = self._send(local) if local and self._ranks.rank != 0 else None
        number, errors = answer or self._last_answer()
        errors, self._handled_answer, self._failed_since = errors if number > self._handled_answer else [], number, None
        for finding in local if answer is None and self._ranks.rank != 0 else ():
            if all(finding.rule != error.rule for error in errors):
                log_finding(finding)
        return errors

    def _last_answer(self) -> tuple[int, list[Finding]]:
        with suppress(RuntimeError):
            return self._channel.last_answer()
        return self._handled_answer, []

    def _send(self, findings: list[Finding]) -> tuple[int, list[Finding]] | None:
        answer = None
        with suppress(RuntimeError):
            number = self._channel.post(findings)
            if wait_until(lambda: self._channel.last_answer()[0] >= number, ANSWER_TIMEOUT_SECONDS):
                answer = self._channel.last_answer()
            self._channel.acknowledge()
        return answer

    def _read(self) -> None:
        """On rank 0: report the posted findings, and answer."""
        with self._reading:
            if not self._collect():
                return
            if self._reporter.pending.errors():
                wait_until(self._have_all_posted, GATHER_SECONDS)
            self._reporter.flush()
            self._channel.answer(self._reporter.pending.errors())

    def _collect(self) -> bool:
        posts = self._channel.unread()
        for rank, findings in posts:
            self._reporter.pending.receive(findings)
            if rank == 0 or any(finding.severity == "error" for finding in findings):
                self._senders.add(rank)
        return bool(posts)

    def _have_all_posted(self) -> bool:
        self._collect()
        return len(self._senders) == self._ranks.size

    def _tick(self) -> None:
        if self._ranks.rank == 0:
            self._read()
        self._exit_if_blocked_after_failure()
        if self._stalls is not None and self._failed_since is None:
            self._stalls.tick()

    def _exit_if_blocked_after_failure(self) -> None:
        """No exception reaches a thread that waits in a collective, and a launcher kills only the ranks on its node."""
        idle = self._watchdog.idle
        if idle < STUCK_SECONDS:
            self._next_check, self._failed_since = STUCK_SECONDS, None
        elif (since := self._failed_since) is not None:
            if time.monotonic() - since > STUCK_SECONDS and not self._watchdog.is_saving():
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(1)
        elif idle >= self._next_check:
            self._next_check = idle + STUCK_SECONDS
            number, errors = self._channel.last_answer()
            if errors and number > self._handled_answer:
                self._failed_since = time.monotonic()
