"""Compare trainguard with its peers: `python -m benchmarks.compare [--overhead]`. See docs/measurements.md."""

import argparse
import gc
import json
import logging
import warnings
from dataclasses import asdict
from pathlib import Path

import datasets
import torch

from benchmarks.compare import cases, overhead, tables, trial
from benchmarks.compare.tools import TOOLS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("--overhead", nargs="?", const=100, type=int, metavar="STEPS", help="print only the overhead")
    parser.add_argument("--messages", type=Path, metavar="FILE", help="write every scored message there, as JSON")
    options = parser.parse_args()
    if options.overhead is not None and options.overhead < 1:
        parser.error("--overhead needs at least one step")
    torch.set_num_threads(1)
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    datasets.disable_progress_bars()
    if options.overhead:
        print(overhead.render(options.overhead))
        return
    tools = [name for name, tool in TOOLS.items() if tool.present]
    trial.warm_up(tools)
    gc.freeze()
    names = [cases.CONTROL, *cases.FAULTS, *cases.HEALTHY]
    trials = {tool: {case: trial.run(case, tool) for case in names} for tool in tools}
    if options.messages:
        options.messages.write_text(json.dumps(trials, default=asdict, indent=1))
    print(tables.render(trials))


if __name__ == "__main__":
    main()
