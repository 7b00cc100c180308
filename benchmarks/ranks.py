"""What the guard adds to the small step on 2 and on 4 CPU ranks, and what its vote costs alone.

    python -m benchmarks.ranks [--ranks 2 4] [--steps 100] [--launches 3]

Launches differ by more than the steps within one suggest, so the error is taken from their spread.
With fewer cores than ranks, the figures measure the scheduler.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import time

import numpy as np
import torch.distributed as dist

from benchmarks.small_step import WARM_UP_STEPS, make_trainer, mean_with_error, percent_added, step_times
from trainguard import TrainGuardCallback
from trainguard.distributed.group import Ranks

VOTES = 500


def vote_seconds() -> float:
    ranks, seconds = Ranks(), []
    ranks.join()
    for _ in range(VOTES):
        started = time.perf_counter()
        ranks.vote([0, 0])
        seconds.append(time.perf_counter() - started)
    return float(np.median(seconds))


def measure(steps: int) -> None:
    """On each rank. The trainers take steps in turn, in the same order on all ranks."""
    logging.getLogger("trainguard").setLevel(logging.WARNING)
    callback = TrainGuardCallback()
    trainers = [make_trainer(WARM_UP_STEPS + steps, callbacks) for callbacks in ([], [callback], [])]
    plain, guarded, control = step_times(trainers)
    if callback.report.verdict != "pass":
        sys.exit(f"the guarded run's verdict is {callback.report.verdict}, so its time says nothing")
    added = percent_added((plain + control) / 2, guarded).mean(), percent_added(plain, control).mean()
    figures = [np.median(plain), *added, vote_seconds()]
    if dist.get_rank() == 0:
        print(json.dumps(figures))
    dist.destroy_process_group()


def launch(ranks: int, steps: int) -> list[float]:
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={ranks}", "-m", "benchmarks.ranks", f"--steps={steps}"]
    done = subprocess.run(command, env={**os.environ, "OMP_NUM_THREADS": "1"}, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.returncode)
    figures: list[float] = json.loads(done.stdout.splitlines()[-1])
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--steps", type=int, default=100, help="timed steps of each trainer")
    parser.add_argument("--launches", type=int, default=3)
    options = parser.parse_args()
    if min(*options.ranks, options.steps, options.launches) < 2:
        parser.error("--ranks, --steps and --launches must be at least 2")
    if "RANK" in os.environ:
        measure(options.steps)
        return
    for ranks in options.ranks:
        step, guard, control, vote = np.array([launch(ranks, options.steps) for _ in range(options.launches)]).T
        print(f"{ranks} ranks on {os.cpu_count()} cores: step {step.mean() * 1e3:.1f} ms")
        print(f"  the guard adds:    {mean_with_error(guard)}, by launch {guard.round(1)}")
        print(f"  control, no guard: {mean_with_error(control)}, by launch {control.round(1)}")
        print(f"  the vote alone:    {vote.mean() * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
