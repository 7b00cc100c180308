"""The command line that the sweeps share, and a forked process for each run."""

import argparse
import gc
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from sweeps.cases.outcome import Case, Json, Outcome, attempt, verify_in_python
from sweeps.cases.run import Run


@dataclass(frozen=True)
class Job:
    name: str
    case: Case
    run: Run
    verify: Callable[[], Json] = verify_in_python


def by_name(cases: Iterable[Case]) -> dict[str, Case]:
    return {case.__name__.replace("_", "-"): case for case in cases}


def parser(title: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m sweeps.{title}", description=description)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="NAME", help="run these cases; * matches any text")
    parser.add_argument("--list", action="store_true", help="describe the cases, and run nothing")
    parser.add_argument("--jobs", type=positive, default=1, metavar="N", help="how many runs train at once")
    parser.add_argument("--no-guard", action="store_true", help="only confirm that each model learns")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep each run's model, reports and log here")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def choose(parser: argparse.ArgumentParser, cases: dict[str, Case]) -> tuple[argparse.Namespace, dict[str, Case]]:
    """Reads the command line, and sets up this process for the cases that it asks for."""
    options = parser.parse_args()
    if unknown := [pattern for pattern in options.only if not any(fnmatch(name, pattern) for name in cases)]:
        parser.error(f"no such case: {', '.join(unknown)}")
    chosen = {name: case for name, case in cases.items() if any(fnmatch(name, only) for only in options.only)}
    if options.list:
        print("\n".join(f"{name:34} {case.__doc__}" for name, case in chosen.items()))
        parser.exit()
    torch.set_num_threads(1)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    os.environ.pop("TRAINGUARD_REPORT_DIR", None)
    return options, chosen


def outcomes(jobs: list[Job], processes: int, keep: Path | None) -> Iterator[tuple[Job, Outcome]]:
    """Each job with its outcome, as it ends."""
    gc.collect()
    gc.freeze()
    context = multiprocessing.get_context("fork")
    waiting = jobs[::-1]
    running: dict[Any, tuple[Job, Any]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < processes:
                job = waiting.pop()
                reader, writer = context.Pipe(duplex=False)
                child = context.Process(target=_work, args=(job, keep, writer))
                child.start()
                writer.close()
                running[reader] = job, child
            for ready in wait(list(running)):
                job, child = running.pop(ready)
                yield job, _receive(ready, child)
    finally:
        for _, child in running.values():
            child.kill()


def _receive(reader: Any, child: Any) -> Outcome:
    with reader:
        try:
            return reader.recv()
        except EOFError:
            return Outcome(crash="The process died")
        finally:
            child.kill()
            child.join()


def _work(job: Job, keep: Path | None, writer: Connection) -> None:
    folder = None
    if keep:
        keep.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"{job.name.replace(' ', '_')}_", dir=keep))
    with (folder / "log.txt" if folder else Path(os.devnull)).open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    outcome = attempt(job.case, job.run, folder, job.verify)
    print(flush=True)
    writer.send(outcome)
