"""Runs one job for each architecture, each in a forked process, and keeps the results as JSON lines."""

import argparse
import gc
import json
import logging
import multiprocessing
import os
import resource
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from sweeps import tiny

Result = dict[str, Any]
Job = Callable[[str], Result]

RESULTS = Path(__file__).parent / "results"
SECONDS = 120
MEMORY = 12 * 2**30


def isolated(job: Job, name: str) -> Result:
    """The job's result. A job that raises, dies or runs out of time or memory has the status `failed`."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_work, args=(job, name, writer))
    started = time.monotonic()
    child.start()
    writer.close()
    try:
        result = reader.recv() if reader.poll(SECONDS) else {"status": "failed", "reason": f"took over {SECONDS} s"}
    except EOFError:
        result = {"status": "failed", "reason": "the process died"}
    finally:
        child.kill()
        child.join()
        reader.close()
    return {"name": name, **result, "seconds": round(time.monotonic() - started, 1)}


def _work(job: Job, name: str, writer: Connection) -> None:
    _prepare()
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    try:
        writer.send(job(name))
    except tiny.NotBuilt as error:
        writer.send({"status": "skipped", "reason": str(error)})
    except Exception as error:
        writer.send({"status": "failed", "reason": tiny.one_line(error)})


def _prepare() -> None:
    os.environ["TRAINGUARD_RERAISE"] = "1"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    sys.stdout = sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115


def sweep(job: Job, title: str, description: str | None) -> list[Result]:
    """Read the command line, run what has no result yet, and return every result."""
    parser = argparse.ArgumentParser(prog=f"python -m sweeps.{title}", description=description)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="run these again: llama, causal/bert or masked")
    parser.add_argument("--fresh", action="store_true", help="forget earlier results")
    parser.add_argument("--tables", action="store_true", help="run nothing, and print the results so far")
    parser.add_argument("--results", type=Path, default=RESULTS, metavar="FOLDER", help="where results are kept")
    options = parser.parse_args()
    names = tiny.names()
    if unknown := set(options.only or ()) - {part for name in names for part in _aliases(name)}:
        parser.error(f"no such architecture: {', '.join(sorted(unknown))}")

    path = options.results / f"{title}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    if options.fresh:
        path.unlink(missing_ok=True)
    lines = path.read_text().splitlines() if path.exists() else []
    known = {result["name"]: result for result in map(json.loads, lines)}
    if options.only:
        wanted = list(dict.fromkeys(name for only in options.only for name in names if only in _aliases(name)))
    else:
        wanted = [name for name in names if name not in known]
    if wanted and not options.tables:
        _warm_up(job)
        for name in wanted:
            known[name] = result = isolated(job, name)
            with path.open("a") as file:
                print(json.dumps(result), file=file)
            print(name, result["status"], result.get("reason", ""), file=sys.stderr)
    return [known[name] for name in names if name in known]


def _aliases(name: str) -> list[str]:
    return [name, *name.split("/")]


def _warm_up(job: Job) -> None:
    """Pay for the lazy imports once, and not in every child."""
    streams = sys.stdout, sys.stderr
    _prepare()
    try:
        job("causal/llama")
    finally:
        sys.stdout, sys.stderr = streams
    gc.freeze()


def table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    """A Markdown table and a blank line."""
    header = list(header)
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |\n" for line in lines)
