"""One case under one tool, in a forked process so that nothing carries over to the next."""

import contextlib
import hashlib
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

from benchmarks.compare import cases
from benchmarks.compare.tools import TOOLS, Alarms
from trainguard import TrainGuardError


@dataclass(frozen=True)
class Trial:
    alarms: Alarms
    error: str | None  # the exception that ended the run
    updates: int
    digest: str  # of the final weights and the logged losses


def run(case: str, tool: str) -> Trial:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _silence) as pool:
        return pool.submit(_train, case, tool).result()


def warm_up(tools: list[str]) -> None:
    """Pay for the lazy imports once, before the forks."""
    for case, tool in [*((cases.CONTROL, tool) for tool in tools), *((case, tools[0]) for case in cases.HEALTHY)]:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
            trainer = cases.build(case, folder)
            if case == cases.CONTROL:
                trainer.args.max_steps = 1
                TOOLS[tool].attach(trainer)
                trainer.train()


def _silence() -> None:
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


def _train(case: str, tool: str) -> Trial:
    with tempfile.TemporaryDirectory() as folder:
        trainer = cases.build(case, folder)
        read = TOOLS[tool].attach(trainer)
        error = None
        try:
            trainer.train()
        except TrainGuardError:
            error = ""  # its text holds rule ids and fixes, which must not count: the messages are among the alarms
        except Exception as raised:
            error = str(raised)
        digest = hashlib.sha256(repr(cases.kit.outcome(trainer)[:2]).encode()).hexdigest()
        return Trial(list(dict.fromkeys(read())), error, trainer.state.global_step, digest)
