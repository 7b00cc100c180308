"""What the guard changes, finds, costs and skips on each training stack: `python -m benchmarks.stacks [STACK ...]`.

Each stack runs under `accelerate launch`, on real GPUs where there are any and else on the emulated device. It prints
a Markdown table, and fails if a target is missed. `make bench-stacks` installs DeepSpeed for it.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from trainguard.core.catalogue import catalogue

STACKS = {"one": "One process", "ddp": "DDP", "fsdp2": "FSDP2", "zero2": "ZeRO-2", "zero3": "ZeRO-3"}
BAD_ROW = 21
"""In order, with four rows a rank, it reaches rank 1 in step 3."""
MOST_SKIPPED = 2
_COLUMNS = (
    "Stack",
    "Same results",
    "Ranks stopped by a bad row",
    "Syncs a step, off and on",
    "Peak bytes, off and on",
    "Skipped",
)

Ranks = list[dict[str, Any]]
"""What `stacks_rank.py` has measured on each."""


def launch(stack: str, folder: Path) -> Ranks:
    kit, count = import_module("tests.gpu.kit"), 1 if stack == "one" else 2
    options = () if count == 1 else getattr(kit, stack.upper())
    options += ("--gradient_clipping=1.0",) if stack.startswith("zero") else ()
    (own := folder / stack).mkdir()
    program = "-m", "benchmarks.stacks_rank", kit.saved(folder), own
    result = kit.launch(*program, ranks=count, options=(*options, "--mixed_precision=bf16"), timeout=900)
    if result.returncode:
        sys.exit(f"{result.stdout}\n{STACKS[stack]} did not run to its end")
    return [json.loads((own / f"rank{rank}.json").read_text()) for rank in range(count)]


def misses(ranks: Ranks) -> Iterator[str]:
    for number, rank in enumerate(ranks):
        if rank["differences"]:
            yield f"on rank {number}, the guard changes the {' and the '.join(rank['differences'])}"
        if rank["alarms"] or rank["verdict"] != "pass":
            yield f"on rank {number}, the healthy run is {rank['verdict']!r} with {rank['alarms']}"
        if not _names_the_row(rank):
            yield f"rank {number} is not stopped for row {BAD_ROW}, but for {rank['stopped']}"
        if rank["syncs"][1] > rank["syncs"][0] + 1:
            yield f"on rank {number}, a usual step has {rank['syncs'][1] - rank['syncs'][0]} more syncs"
        if rank["peak"][1] > rank["peak"][0]:
            yield f"on rank {number}, the peak of memory is {rank['peak'][1] - rank['peak'][0]:,} bytes higher"
    if len(skipped := _skipped(ranks)) > MOST_SKIPPED:
        yield f"{len(skipped)} rules are skipped"
    for name in skipped:
        if name == "nonfinite-update" or name not in catalogue() or catalogue()[name].family in ("batch", "labels"):
            yield f"{name} is skipped"


def row(title: str, ranks: Ranks) -> str:
    def pairs(key: str) -> str:
        return "; ".join(dict.fromkeys(f"{rank[key][0]:,} and {rank[key][1]:,}" for rank in ranks))

    same = "no" if any(rank["differences"] for rank in ranks) else "yes"
    stops = f"{sum(map(_names_the_row, ranks))} of {len(ranks)}, naming row {BAD_ROW}"
    skipped = ", ".join(f"`{name}`" for name in _skipped(ranks)) or "none"
    return _line(title, same, stops, pairs("syncs"), pairs("peak"), skipped)


def _names_the_row(rank: dict[str, Any]) -> bool:
    return bool(rank["stopped"] == [["token-id-out-of-range", [BAD_ROW]]])


def _skipped(ranks: Ranks) -> list[str]:
    return sorted({name for rank in ranks for name in rank["skipped"]})


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stacks", description=__doc__)
    parser.add_argument("stacks", nargs="*", metavar="STACK", help=f"any of {', '.join(STACKS)}; all by default")
    stacks = parser.parse_args(arguments).stacks or list(STACKS)
    if unknown := set(stacks) - STACKS.keys():
        parser.error(f"there is no stack {min(unknown)!r}; the stacks are {', '.join(STACKS)}")
    if any(stack.startswith("zero") for stack in stacks) and not find_spec("deepspeed"):
        parser.error("ZeRO needs DeepSpeed, which `make bench-stacks` installs; or name the other stacks")
    if obstacle := import_module("tests.emulated_cuda").obstacle():
        parser.error(obstacle)
    if torch.cuda.device_count() == 1 and set(stacks) != {"one"}:
        parser.error("there is one GPU, and every stack but 'one' needs two")
    # DeepSpeed logs to the standard output as it is imported.
    with tempfile.TemporaryDirectory(prefix="trainguard-bench-") as folder, redirect_stdout(sys.stderr):
        results = {STACKS[stack]: launch(stack, Path(folder)) for stack in stacks}
    print(f"On {next(iter(results.values()))[0]['device']}. Where the ranks differ, each has its own figures.\n")
    print(_line(*_COLUMNS), _line(*["---"] * len(_COLUMNS)), *(row(*each) for each in results.items()), sep="\n")
    if missed := [f"{title}: {miss}" for title, ranks in results.items() for miss in misses(ranks)]:
        sys.exit("\n".join(["\nMissed:", *missed]))


if __name__ == "__main__":
    main(sys.argv[1:])
